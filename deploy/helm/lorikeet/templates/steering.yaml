{{- if .Values.steering.enabled }}
{{- $steering := .Values.steering }}
{{- $name := print (include "lorikeet.name" .) "-steering" }}
{{- $files := dict
  "haproxy.cfg" (tpl (.Files.Get "files/haproxy.cfg") .)
  "adapter_name.lua" (.Files.Get "files/adapter_name.lua")
  "base-names.txt" (include "lorikeet.baseNames" .)
}}
apiVersion: v1
kind: ConfigMap
{{ include "lorikeet.metadata" (dict "root" . "name" $name) }}
data:
  {{- toYaml $files | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "lorikeet.metadata" (dict "root" . "name" $name) }}
spec:
  replicas: {{ $steering.replicas }}
  selector:
    matchLabels:
      {{- include "lorikeet.proxies" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "lorikeet.proxies" . | nindent 8 }}
      annotations:
        checksum/config: {{ toJson $files | sha256sum | quote }} # HAProxy reads its files only at the start
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ include "lorikeet.gracePeriod" . }}
      securityContext:
        {{- toYaml .Values.deployment.podSecurityContext | nindent 8 }}
      {{- include "lorikeet.pullSecrets" . | nindent 6 }}
      {{- include "lorikeet.given" (pick $steering "nodeSelector" "tolerations") | indent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "lorikeet.proxies" . | nindent 14 }}
      containers:
        - name: haproxy
          # The official image is stopped with SIGUSR1, on which HAProxy lets open requests finish.
          image: {{ print $steering.image.repository ":" $steering.image.tag | quote }}
          imagePullPolicy: {{ $steering.image.pullPolicy }}
          command: [haproxy, -W, -db, -f, haproxy.cfg]
          workingDir: /etc/steering
          ports:
            - {name: http, containerPort: {{ .Values.deployment.ports.http }}}
            - {name: probes, containerPort: {{ .Values.deployment.ports.metrics }}}
          readinessProbe:
            httpGet: {path: /ready, port: probes}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /live, port: probes}
            timeoutSeconds: 5
          {{- include "lorikeet.drainDelay" . | nindent 10 }}
          resources:
            {{- toYaml $steering.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.deployment.securityContext | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/steering, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
{{- end }}
