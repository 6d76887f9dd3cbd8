{{- with .Values.autoscaling }}
{{- if .enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "lorikeet.metadata" (dict "root" $ "name" (include "lorikeet.name" $)) }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "lorikeet.name" $ }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: {{ quote .metric }}}
        target: {type: AverageValue, averageValue: {{ quote .waitingPerReplica }}}
  {{- include "lorikeet.given" (pick . "behavior") | indent 2 }}
{{- end }}
{{- end }}
