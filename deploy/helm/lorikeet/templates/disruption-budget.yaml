{{- if .Values.disruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "lorikeet.metadata" (dict "root" . "name" (include "lorikeet.name" .)) }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "lorikeet.servers" . | nindent 6 }}
{{- if .Values.steering.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "lorikeet.metadata" (dict "root" . "name" (print (include "lorikeet.name" .) "-steering")) }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "lorikeet.proxies" . | nindent 6 }}
{{- end }}
{{- end }}
