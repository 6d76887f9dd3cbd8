{{- if .Values.inferencePool.enabled }}
{{- $picker := .Values.inferencePool.endpointPicker }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
{{ include "lorikeet.metadata" (dict "root" . "name" (include "lorikeet.name" .)) }}
spec:
  selector:
    matchLabels:
      {{- include "lorikeet.servers" . | nindent 6 }}
  targetPorts:
    - number: {{ .Values.deployment.ports.http }}
  endpointPickerRef:
    name: {{ $picker.name | required "set inferencePool.endpointPicker.name to the endpoint picker's Service" | quote }}
    port: {number: {{ $picker.port }}}
    failureMode: {{ $picker.failureMode }}
{{- end }}
