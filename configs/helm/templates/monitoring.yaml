{{- $labels := merge (include "epd.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitor }}
---
# An application's /metrics covers its whole fleet, whichever pod is asked, so scraping each proxy pod would count
# everything several times. A cluster has one head pod, and Serve always listens there.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "epd.labels" . | nindent 6 }}
      ray.io/node-type: head
  podMetricsEndpoints:
    {{- range .Values.applications }}
    {{- if eq .import_path "ray_epd.app:build" }}
    - port: serve
      path: {{ printf "%s/metrics" (.route_prefix | default "/" | trimSuffix "/") | quote }}
      interval: 15s
      honorLabels: true
      authorization:
        credentials: {name: {{ $.Values.secretName | quote }}, key: EPD_READ_KEY}
      relabelings:  # these also label `up`, which is all that an application leaves if it does not answer
        - {targetLabel: job, replacement: ray-epd}
        - {targetLabel: release, replacement: {{ $.Release.Name | quote }}}
        - {targetLabel: application, replacement: {{ .name | quote }}}
    {{- end }}
    {{- end }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ printf "%s-dashboard" .Release.Name | quote }}
  labels:
    {{- include "epd.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  ray-epd.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
