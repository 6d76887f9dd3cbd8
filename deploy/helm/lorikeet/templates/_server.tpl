{{/* Through JSON, a large number doesn't become 2e+06. */}}
{{- define "lorikeet.text" -}}
{{- kindIs "string" . | ternary . (toJson .) -}}
{{- end }}

{{/* The user's flags, as a JSON list of --flag=text and --switch. */}}
{{- define "lorikeet.userFlags" -}}
{{- $flags := list -}}
{{- range $name, $value := .Values.flags -}}
  {{- if kindIs "bool" $value -}}
    {{- if $value }}{{ $flags = append $flags (print "--" $name) }}{{ end -}}
  {{- else if not (kindIs "invalid" $value) -}}
    {{- range kindIs "slice" $value | ternary $value (list $value) -}}
      {{- $flags = append $flags (print "--" $name "=" (include "lorikeet.text" .)) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- range .Values.deployment.args -}}
  {{- $bare := has (toJson .value) (list "null" "\"\"") -}}
  {{- $flags = append $flags ($bare | ternary .name (print .name "=" (include "lorikeet.text" .value))) -}}
{{- end -}}
{{- toJson $flags -}}
{{- end }}

{{/* What the probes and Services rely on would otherwise be overridden, or the user's wish ignored. */}}
{{- define "lorikeet.refuseClashes" -}}
{{- $ours := dict
  "--device" "device"
  "--hostname" "deployment.hostname"
  "--port" "deployment.ports.http"
  "-p" "deployment.ports.http"
  "--grpc-port" "deployment.ports.grpc"
  "--prometheus-port" "deployment.ports.metrics"
  "--graceful-termination-timeout" "deployment.drain.timeoutSeconds"
-}}
{{- range .Values.deployment.env -}}
  {{- $flag := print "--" (lower .name | replace "_" "-") -}}
  {{- if hasKey $ours $flag -}}
    {{- fail (printf "the chart sets %s itself; use the value %s" .name (get $ours $flag)) -}}
  {{- end -}}
{{- end -}}
{{- $ours = merge $ours (dict
  "--api-key" "secrets.apiKey" "--admin-key" "secrets.adminKey" "--tenant-keys" "secrets.tenantKeys") -}}
{{- range include "lorikeet.userFlags" . | fromJsonArray -}}
  {{- $flag := splitList "=" . | first -}}
  {{- if hasKey $ours $flag -}}
    {{- fail (printf "the chart sets %s itself; use the value %s" $flag (get $ours $flag)) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{- define "lorikeet.args" -}}
{{- include "lorikeet.refuseClashes" . -}}
{{- $deployment := .Values.deployment -}}
- --device={{ .Values.device }}
- {{ print "--hostname=" $deployment.hostname | quote }}
- --port={{ $deployment.ports.http }}
- --prometheus-port={{ $deployment.ports.metrics }}
{{- if .Values.grpcService.enabled }}
- --grpc-port={{ $deployment.ports.grpc }}
{{- end }}
- --graceful-termination-timeout={{ int $deployment.drain.timeoutSeconds }}
{{- range include "lorikeet.userFlags" . | fromJsonArray }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "lorikeet.env" -}}
{{- /* A switch takes no "false" on the command line, but its variable does, as does any other flag's. */ -}}
{{- range $name, $value := .Values.flags }}
{{- if eq (toJson $value) "false" }}
- {name: {{ upper $name | replace "-" "_" }}, value: "false"}
{{- end }}
{{- end }}
{{- range $variable, $field := dict "HF_TOKEN" "hubToken" "API_KEY" "apiKey" "ADMIN_KEY" "adminKey" }}
{{- $secret := get $.Values.secrets $field }}
{{- if $secret.name }}
{{- range $.Values.deployment.env }}
{{- if eq .name $variable }}
{{- fail (printf "secrets.%s and deployment.env both set %s; leave one out" $field $variable) }}
{{- end }}
{{- end }}
- name: {{ $variable }}
  valueFrom:
    secretKeyRef: {name: {{ quote $secret.name }}, key: {{ quote $secret.key }}}
{{- end }}
{{- end }}
{{- if .Values.secrets.tenantKeys.name }}
- {name: TENANT_KEYS, value: /etc/lorikeet/tenant-keys}
{{- end }}
{{- with .Values.deployment.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* The three probes by their fields' names, as YAML. The start may take half an hour, for a download. */}}
{{- define "lorikeet.probes" -}}
{{- $probes := dict
  "startupProbe" (dict "path" "/startup" "periodSeconds" 5 "timeoutSeconds" 30 "failureThreshold" 360)
  "readinessProbe" (dict "path" "/ready" "periodSeconds" 5 "timeoutSeconds" 5 "failureThreshold" 2)
  "livenessProbe" (dict "path" "/live" "periodSeconds" 10 "timeoutSeconds" 10 "failureThreshold" 6)
-}}
{{- range $field, $usual := $probes -}}
  {{- $given := get $.Values.deployment $field | default dict -}}
  {{- $probe := omit $usual "path" -}}
  {{- if not (or $given.exec $given.tcpSocket $given.grpc) -}}
    {{- $_ := set $probe "httpGet" (dict "path" $usual.path "port" "http") -}}
  {{- end -}}
  {{- $_ := set $probes $field (mergeOverwrite $probe $given) -}}
{{- end -}}
{{- toYaml $probes -}}
{{- end }}

{{- define "lorikeet.image" -}}
{{- $image := .Values.deployment.image -}}
{{- $image.repository }}:{{ $image.tag | default (print .Chart.AppVersion "-" .Values.device) -}}
{{- end }}

{{/* Not in values.yaml, where a user's resources would be merged with it and not replace it. */}}
{{- define "lorikeet.resources" -}}
{{- $usual := eq .Values.device "cuda" | ternary (dict "limits" (dict "nvidia.com/gpu" 1)) dict -}}
{{- .Values.deployment.resources | default $usual | toYaml -}}
{{- end }}

{{/* The pod's last seconds: the delay, the drain, and time to send errors and exit. */}}
{{- define "lorikeet.gracePeriod" -}}
{{- add .Values.deployment.drain.delaySeconds .Values.deployment.drain.timeoutSeconds 10 -}}
{{- end }}

{{- define "lorikeet.drainDelay" -}}
{{- with .Values.deployment.drain.delaySeconds -}}
lifecycle:
  preStop:
    sleep: {seconds: {{ int . }}}
{{- end }}
{{- end }}

{{- define "lorikeet.pullSecrets" -}}
{{- with .Values.deployment.image.pullSecrets -}}
imagePullSecrets:
{{- range . }}
  - name: {{ quote . }}
{{- end }}
{{- end }}
{{- end }}

{{/* What a request may call the base model, one name a line. */}}
{{- define "lorikeet.baseNames" -}}
{{- $given := include "lorikeet.userFlags" . | fromJsonArray -}}
{{- range .Values.deployment.env -}}
  {{- if .value }}{{ $given = prepend $given (print "--" (lower .name | replace "_" "-") "=" .value) }}{{ end -}}
{{- end -}}
{{- $model := "microsoft/Phi-3-mini-4k-instruct" -}}
{{- $names := list "__base_model__" "tgi" "dummy" -}}
{{- range $given -}}
  {{- if hasPrefix "--model-id=" . }}{{ $model = trimPrefix "--model-id=" . }}{{ end -}}
  {{- if hasPrefix "--served-model-name=" . }}{{ $names = append $names (trimPrefix "--served-model-name=" .) }}{{ end -}}
{{- end -}}
{{- append $names (splitList "@" $model | first) | join "\n" -}}
{{- end }}
