{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
{{ include "lorikeet.metadata" (dict "root" . "name" (include "lorikeet.serviceAccountName" .) "annotations" .Values.serviceAccount.annotations) }}
{{- else if .Values.serviceAccount.annotations }}
{{- fail "serviceAccount.annotations go only on an account that the chart makes; set serviceAccount.create, or annotate your own" }}
{{- end }}
