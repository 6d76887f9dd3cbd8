{{/* Short enough to take a suffix. A Service's name, unlike a release's, has no dot and starts with a letter. */}}
{{- define "lorikeet.name" -}}
{{- $usual := contains "lorikeet" .Release.Name | ternary .Release.Name (print .Release.Name "-lorikeet") -}}
{{- if regexMatch "^[0-9]" .Release.Name }}{{ $usual = print "lorikeet-" .Release.Name }}{{ end -}}
{{- .Values.fullnameOverride | default (replace "." "-" $usual) | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{- define "lorikeet.serviceName" -}}
{{- .Values.service.name | default (include "lorikeet.name" .) -}}
{{- end }}

{{- define "lorikeet.serviceAccountName" -}}
{{- $account := .Values.serviceAccount -}}
{{- $account.name | default ($account.create | ternary (include "lorikeet.name" .) "default") -}}
{{- end }}

{{- define "lorikeet.release" -}}
app.kubernetes.io/name: lorikeet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "lorikeet.labels" -}}
{{ include "lorikeet.release" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The labels that select the replicas. */}}
{{- define "lorikeet.servers" -}}
{{ include "lorikeet.release" . }}
app.kubernetes.io/component: server
{{- end }}

{{/* The labels that select the HAProxy pods. */}}
{{- define "lorikeet.proxies" -}}
{{ include "lorikeet.release" . }}
app.kubernetes.io/component: steering
{{- end }}

{{/* A map without its empty fields, as YAML. */}}
{{- define "lorikeet.given" -}}
{{- range $field, $value := . }}
{{- if $value }}
{{ dict $field $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the root context, the object's name, and optionally more labels and annotations. */}}
{{- define "lorikeet.metadata" -}}
metadata:
  name: {{ quote .name }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels:
    {{- merge (include "lorikeet.labels" .root | fromYaml) (.labels | default dict) | toYaml | nindent 4 }}
  {{- include "lorikeet.given" (pick . "annotations") | indent 2 }}
{{- end }}
