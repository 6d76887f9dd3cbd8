{{- $name := include "lorikeet.serviceName" . }}
{{- with .Values.service }}
apiVersion: v1
kind: Service
{{ include "lorikeet.metadata" (dict "root" $ "name" $name "labels" .additionalLabels "annotations" .annotations) }}
spec:
  type: {{ .serviceType }}
  selector:
    {{- include ($.Values.steering.enabled | ternary "lorikeet.proxies" "lorikeet.servers") $ | nindent 4 }}
  ports:
    - {name: http, port: {{ .port }}, targetPort: http}
{{- end }}
{{- with .Values.grpcService }}
{{- if .enabled }}
---
apiVersion: v1
kind: Service
{{ include "lorikeet.metadata" (dict "root" $ "name" (print $name "-grpc") "annotations" .annotations) }}
spec:
  type: {{ .serviceType }}
  selector:
    {{- include "lorikeet.servers" $ | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .port }}, targetPort: grpc, appProtocol: kubernetes.io/h2c}
{{- end }}
{{- end }}
---
# Each replica by its own address, for HAProxy and Prometheus. Metrics need no key, so only this has their port.
apiVersion: v1
kind: Service
{{ include "lorikeet.metadata" (dict "root" . "name" (print (include "lorikeet.name" .) "-replicas") "labels" (include "lorikeet.servers" . | fromYaml)) }}
spec:
  clusterIP: None
  # DNS answers are cached, so HAProxy should learn of a replica while it starts. It asks /ready itself.
  publishNotReadyAddresses: true
  selector:
    {{- include "lorikeet.servers" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.deployment.ports.http }}, targetPort: http}
    - {name: metrics, port: {{ .Values.deployment.ports.metrics }}, targetPort: metrics}
