{{- if .Values.cache.size -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ printf "%s-cache" .Release.Name | quote }}
  labels: {{- include "epd.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep  # the weights outlive `helm uninstall`
spec:
  accessModes: [ReadWriteMany]
  {{- if hasKey .Values.cache "storageClassName" }}
  storageClassName: {{ .Values.cache.storageClassName | quote }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.cache.size | quote }}}
{{- end }}
