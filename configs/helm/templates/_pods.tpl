{{/* The labels of every object and pod of a release. KubeRay sets `app.kubernetes.io/name` on pods itself. */}}
{{- define "epd.labels" -}}
ray-epd/service: {{ .Release.Name | quote }}
{{- end }}

{{/* The environment of a pod. Takes `root` and `drainSeconds`. docs/operating.md explains HAProxy's variables. */}}
{{- define "epd.env" -}}
{{- $values := .root.Values }}
{{- $variables := dict
  "RAY_SERVE_ENABLE_HA_PROXY" "1"
  "RAY_SERVE_HAPROXY_BINARY_PATH" "/usr/local/bin/epd-haproxy"
  "RAY_SERVE_HAPROXY_RETRIES" "60"
  "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S" "3600"
  "RAY_SERVE_HAPROXY_MAXCONN" "20000"
  "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S" "2"
  "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S" (toString .drainSeconds)
  "HF_HOME" "/cache/huggingface"
  "VLLM_CACHE_ROOT" "/cache/vllm"
  "FLASHINFER_WORKSPACE_BASE" "/cache/flashinfer"
}}
{{- range $name, $value := $values.env }}
{{- $_ := set $variables $name $value }}
{{- end -}}
envFrom:
  - secretRef: {name: {{ $values.secretName | quote }}}
env:
  {{- /* Named one by one, so that a pod does not start without them and serve everyone. */}}
  {{- range list "VLLM_API_KEY" "EPD_ADMIN_KEY" "EPD_READ_KEY" }}
  - name: {{ . }}
    valueFrom:
      secretKeyRef: {name: {{ $values.secretName | quote }}, key: {{ . }}}
  {{- end }}
  {{- range $name, $value := $variables }}
  - {name: {{ $name | quote }}, value: {{ toJson $value }}}
  {{- end }}
{{- end }}

{{/* The pod template of a group. Takes `root`, `group` (its values) and `kind` (head, proxy, nvidia or ascend). */}}
{{- define "epd.pod" -}}
{{- $values := .root.Values }}
{{- $group := .group }}
{{- $hasDevices := has .kind (list "nvidia" "ascend") }}
{{- /* Streams move off a worker that ends, and KubeRay starts no replacement until it has. So the default is short. */}}
{{- $drainSeconds := int (dig "drainSeconds" 60 $group) }}
{{- $limits := dict "cpu" (toString $group.cpu) "memory" $group.memory }}
{{- $tolerations := $group.tolerations | default list }}
{{- $mounts := list (dict "name" "shm" "mountPath" "/dev/shm") (dict "name" "cache" "mountPath" "/cache") }}
{{- $volumes := list (dict "name" "shm" "emptyDir" (dict "medium" "Memory")) }}
{{- if or $values.cache.claimName $values.cache.size }}
  {{- $claim := $values.cache.claimName | default (printf "%s-cache" .root.Release.Name) }}
  {{- $volumes = append $volumes (dict "name" "cache" "persistentVolumeClaim" (dict "claimName" $claim)) }}
{{- else }}
  {{- $volumes = append $volumes (dict "name" "cache" "emptyDir" dict) }}
{{- end }}
{{- if $hasDevices }}
  {{- $device := $group.deviceResource | default (eq .kind "nvidia" | ternary "nvidia.com/gpu" "huawei.com/Ascend910") }}
  {{- $_ := set $limits $device (toString $group.devices) }}
  {{- $tolerations = append $tolerations (dict "key" $device "operator" "Exists" "effect" "NoSchedule") }}
  {{- with $group.rdmaResource }}
    {{- $_ := set $limits . "1" }}
  {{- end }}
  {{- with $values.diskCache.hostPath }}
    {{- $mounts = append $mounts (dict "name" "disk-cache" "mountPath" "/disk-cache") }}
    {{- $volumes = append $volumes (dict "name" "disk-cache" "hostPath" (dict "path" . "type" "Directory")) }}
  {{- end }}
{{- end }}
{{- if eq .kind "ascend" }}
  {{- /* The addresses of the NPUs' own network ports. */}}
  {{- $mounts = append $mounts (dict "name" "hccn" "mountPath" "/etc/hccn.conf" "readOnly" true) }}
  {{- $volumes = append $volumes (dict "name" "hccn" "hostPath" (dict "path" "/etc/hccn.conf" "type" "File")) }}
{{- end -}}
metadata:
  labels: {{- include "epd.labels" .root | nindent 4 }}
  {{- with $group.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- /* A Service named vllm would otherwise set VLLM_PORT to a URL, which vLLM cannot read. */}}
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ add $drainSeconds 30 }}
  securityContext: {{- toYaml ($values.podSecurityContext | default dict) | nindent 4 }}
  {{- with $values.imagePullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- with pick $group "nodeSelector" "affinity" "runtimeClassName" "priorityClassName" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  {{- with $tolerations }}
  tolerations: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- if eq .kind "proxy" }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "epd.labels" .root | nindent 10 }}
          ray.io/group: proxy
  {{- end }}
  containers:
    - name: ray
      image: {{ $values.image | quote }}
      {{- include "epd.env" (dict "root" .root "drainSeconds" $drainSeconds) | nindent 6 }}
      resources:
        limits: {{- toYaml $limits | nindent 10 }}
      volumeMounts: {{- toYaml $mounts | nindent 8 }}
      {{- if $group.rdmaResource }}
      securityContext:
        capabilities: {add: [IPC_LOCK]}
      {{- end }}
      {{- /* KubeRay adds the other probes. Its liveness probe waits ten minutes, so it kills no pod that is only busy. */}}
      {{- if eq .kind "head" }}
      ports:
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        - {name: serve, containerPort: 8000}
      {{- else if eq .kind "proxy" }}
      ports:
        - {name: serve, containerPort: 8000}
      readinessProbe:  # fails as soon as the pod drains
        httpGet: {path: /-/healthz, port: serve}
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 2
      {{- else }}
      readinessProbe:  # KubeRay's own would wait for Serve's HTTP proxy, which never runs here
        httpGet: {path: /api/healthz, port: 52365}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      {{- end }}
  volumes: {{- toYaml $volumes | nindent 4 }}
{{- end }}
