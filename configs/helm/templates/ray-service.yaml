{{- include "epd.check" . -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "epd.labels" . | nindent 4 }}
spec:
  # After an upgrade has switched to a new cluster, streams through the old one have this long to end.
  rayClusterDeletionDelaySeconds: {{ int .Values.proxy.drainSeconds }}
  excludeHeadPodFromServeSvc: true
  # The proxies' Service. KubeRay makes it, so that it leads to a new cluster only once that one serves. KubeRay selects
  # every worker pod, but the target port is given by name, and the pods with devices have no port of that name.
  serveService:
    metadata:
      name: {{ .Release.Name | quote }}
      {{- with .Values.service.annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      type: {{ .Values.service.type | quote }}
      ports:
        - {name: serve, port: 8000, targetPort: serve}
  serveConfigV2: |
    {{- include "epd.serveConfig" . | nindent 4 }}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # or whoever reaches the dashboard can run code; KubeRay makes the token's Secret
    {{- $autoscales := false }}
    {{- range .Values.workerGroups }}
    {{- $autoscales = or $autoscales (hasKey . "maxReplicas") }}
    {{- end }}
    enableInTreeAutoscaling: {{ $autoscales }}
    {{- with .Values.head.faultTolerance }}
    {{- if eq .backend "redis" }}
    gcsFaultToleranceOptions:
      redisAddress: {{ .redisAddress | quote }}
      {{- with .redisPasswordSecret }}
      redisPassword:
        valueFrom:
          secretKeyRef: {name: {{ quote . }}, key: password}
      {{- end }}
    {{- else if eq .backend "rocksdb" }}
    gcsFaultToleranceOptions:
      backend: rocksdb
      storage: {{- toYaml (merge (pick . "size" "storageClassName") (dict "size" "1Gi")) | nindent 8 }}
    {{- end }}
    {{- end }}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # so that nothing that serves requests ends with the head
      template: {{- include "epd.pod" (dict "root" . "group" .Values.head "kind" "head") | nindent 8 }}
    workerGroupSpecs:
      - groupName: proxy
        replicas: {{ int .Values.proxy.replicas }}
        minReplicas: {{ int .Values.proxy.replicas }}
        maxReplicas: {{ int .Values.proxy.replicas }}
        labels: {ray-epd/group: proxy}
        rayStartParams: {}
        template: {{- include "epd.pod" (dict "root" . "group" .Values.proxy "kind" "proxy") | nindent 10 }}
      {{- range .Values.workerGroups }}
      {{- /* Ray's autoscaler adds a pod only for resources that its group declares. KubeRay declares GPUs itself. */}}
      {{- $resources := deepCopy (.rayResources | default dict) }}
      {{- if eq .accelerator "ascend" }}
      {{- $_ := set $resources "NPU" .devices }}
      {{- end }}
      {{- with .acceleratorType }}
      {{- $_ := set $resources (printf "accelerator_type:%s" .) 1 }}
      {{- end }}
      - groupName: {{ .name | quote }}
        replicas: {{ int .replicas }}
        minReplicas: {{ int .replicas }}
        maxReplicas: {{ int (dig "maxReplicas" .replicas .) }}
        {{- if $resources }}
        rayStartParams:
          resources: {{ toJson $resources | squote | quote }}  # KubeRay passes it through a shell
        {{- else }}
        rayStartParams: {}
        {{- end }}
        template: {{- include "epd.pod" (dict "root" $ "group" . "kind" .accelerator) | nindent 10 }}
      {{- end }}
