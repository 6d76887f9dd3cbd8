{{- $deployment := .Values.deployment }}
{{- $probes := include "lorikeet.probes" . | fromYaml }}
apiVersion: apps/v1
kind: Deployment
{{ include "lorikeet.metadata" (dict "root" . "name" (include "lorikeet.name" .) "labels" $deployment.additionalLabels "annotations" $deployment.additionalAnnotations) }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ $deployment.replicas }}
  {{- end }}
  {{- include "lorikeet.given" (dict "strategy" $deployment.updateStrategy) | indent 2 }}
  # Time for proxies to find a new replica before an old one stops.
  minReadySeconds: 10
  progressDeadlineSeconds: {{ mul $probes.startupProbe.periodSeconds $probes.startupProbe.failureThreshold | add 600 }}
  selector:
    matchLabels:
      {{- include "lorikeet.servers" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "lorikeet.servers" . | fromYaml) $deployment.additionalPodLabels | toYaml | nindent 8 }}
      {{- include "lorikeet.given" (dict "annotations" $deployment.additionalPodAnnotations) | indent 6 }}
    spec:
      serviceAccountName: {{ include "lorikeet.serviceAccountName" . }}
      automountServiceAccountToken: false
      # Every flag reads a variable, and a Service named "grpc" would set GRPC_PORT.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ include "lorikeet.gracePeriod" . }}
      securityContext:
        {{- toYaml $deployment.podSecurityContext | nindent 8 }}
      {{- include "lorikeet.pullSecrets" . | nindent 6 }}
      {{- $placement := pick $deployment "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" }}
      {{- include "lorikeet.given" $placement | indent 6 }}
      containers:
        - name: lorikeet
          image: {{ include "lorikeet.image" . | quote }}
          imagePullPolicy: {{ $deployment.image.pullPolicy }}
          args:
            {{- include "lorikeet.args" . | nindent 12 }}
          {{- with include "lorikeet.env" . }}
          env:
            {{- . | indent 12 }}
          {{- end }}
          {{- include "lorikeet.given" (pick $deployment "envFrom") | indent 10 }}
          ports:
            - {name: http, containerPort: {{ $deployment.ports.http }}}
            - {name: metrics, containerPort: {{ $deployment.ports.metrics }}}
            {{- if .Values.grpcService.enabled }}
            - {name: grpc, containerPort: {{ $deployment.ports.grpc }}}
            {{- end }}
          {{- toYaml $probes | nindent 10 }}
          {{- include "lorikeet.drainDelay" . | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- include "lorikeet.resources" . | nindent 12 }}
          securityContext:
            {{- toYaml $deployment.securityContext | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.secrets.tenantKeys.name }}
            - {name: tenant-keys, mountPath: /etc/lorikeet, readOnly: true}
            {{- end }}
            {{- with $deployment.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: data
          {{- $deployment.cacheVolume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $deployment.sharedMemory }}}
        - name: tmp
          emptyDir: {}
        {{- with .Values.secrets.tenantKeys }}
        {{- if .name }}
        - name: tenant-keys
          secret:
            secretName: {{ quote .name }}
            items: [{key: {{ quote .key }}, path: tenant-keys}]
        {{- end }}
        {{- end }}
        {{- with $deployment.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
