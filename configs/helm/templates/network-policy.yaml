{{- if .Values.networkPolicy.enabled -}}
# Mooncake, NCCL and gloo take no token, so other pods must not reach them. Your network plugin has to enforce policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "epd.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "epd.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:  # the service's own pods, on every port
        - podSelector:
            matchLabels: {{- include "epd.labels" . | nindent 14 }}
    - ports:  # anyone, on the API and the metrics, which the keys guard
        - {port: 8000}
    - from:  # KubeRay's operator, on the dashboard, which the token guards
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - {port: 8265}
{{- end }}
