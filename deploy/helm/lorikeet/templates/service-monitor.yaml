{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "lorikeet.metadata" (dict "root" . "name" (include "lorikeet.name" .) "labels" .Values.serviceMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "lorikeet.servers" . | nindent 6 }}
  endpoints:
    - {port: metrics, path: /metrics, interval: {{ .Values.serviceMonitor.interval }}}
{{- end }}
