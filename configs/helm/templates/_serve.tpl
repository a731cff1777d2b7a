{{/*
The Serve config: the applications of the values, with every deployment kept in the proxy pods.

A deployment's `ray_actor_options` in a Serve config replace those in app/deployments.py as a whole, so they are
repeated here. Options that the values give for a deployment take precedence.
*/}}
{{- define "epd.serveConfig" -}}
{{- $inProxyPods := dict "label_selector" (dict "ray-epd/group" "proxy") }}
{{- $onServesThread := dict "env_vars" (dict "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD" "0") }}
{{- $relaying := merge (dict "num_cpus" 0.1 "runtime_env" $onServesThread) $inProxyPods }}
{{- $optionsByImportPath := dict
  "ray_epd.app:build" (dict "EPDProxy" $relaying "Fleet" (merge (dict "num_cpus" 0) $inProxyPods))
  "ray_epd.app:gateway" (dict "Gateway" $relaying)
}}
{{- $applications := deepCopy .Values.applications }}
{{- range $application := $applications }}
  {{- $deployments := dict }}
  {{- range $application.deployments }}
    {{- $_ := set $deployments .name . }}
  {{- end }}
  {{- range $name, $options := get $optionsByImportPath $application.import_path }}
    {{- $ours := dict "name" $name "ray_actor_options" (deepCopy $options) }}
    {{- $_ := set $deployments $name (mergeOverwrite $ours (get $deployments $name | default dict)) }}
  {{- end }}
  {{- $sorted := list }}
  {{- range $deployments }}
    {{- $sorted = append $sorted . }}
  {{- end }}
  {{- $_ := set $application "deployments" $sorted }}
  {{- if and (eq $application.import_path "ray_epd.app:build") (not (hasKey $application.args "placement_timeout_s")) }}
    {{- /* Pods may still be pulling the image. */}}
    {{- $_ := set $application.args "placement_timeout_s" 1800 }}
  {{- end }}
{{- end -}}
http_options: {host: 0.0.0.0, port: 8000}
logging_config: {log_level: WARNING}  # or Serve would log `args`, which may hold keys
applications: {{- toYaml $applications | nindent 2 }}
{{- end }}

{{/* Refuses values that the schema cannot judge, since they are wrong only together. */}}
{{- define "epd.check" -}}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,46}$" .Release.Name) }}
  {{- fail "KubeRay needs a release name that begins with a letter, has no dot, and has at most 47 characters" }}
{{- end }}
{{- $accelerator := (first .Values.workerGroups).accelerator }}
{{- $groups := list "proxy" "headgroup" }}
{{- range .Values.workerGroups }}
  {{- if has .name $groups }}
    {{- fail (printf "workerGroups: the name '%s' is taken; choose another" .name) }}
  {{- end }}
  {{- $groups = append $groups .name }}
  {{- if ne .accelerator $accelerator }}
    {{- fail "workerGroups: NVIDIA and Ascend need different builds of vLLM, also in the proxies; install one release for each" }}
  {{- end }}
  {{- if lt (int (dig "maxReplicas" .replicas .)) (int .replicas) }}
    {{- fail (printf "workerGroups: '%s' has a maxReplicas below its replicas" .name) }}
  {{- end }}
{{- end }}
{{- $names := list }}
{{- $prefixes := list }}
{{- range .Values.applications }}
  {{- $prefix := .route_prefix | default "/" }}
  {{- if or (has .name $names) (has $prefix $prefixes) }}
    {{- fail (printf "applications: '%s' needs a name and a route_prefix of its own" .name) }}
  {{- end }}
  {{- $names = append $names .name }}
  {{- $prefixes = append $prefixes $prefix }}
  {{- if and .args.disk_cache (not (and $.Values.diskCache.hostPath (regexMatch "^/disk-cache(/|$)" (toString .args.disk_cache.path)))) }}
    {{- fail (printf "applications: the disk_cache of '%s' needs diskCache.hostPath, and a path under /disk-cache" .name) }}
  {{- end }}
{{- end }}
{{- range .Values.applications }}
  {{- $listed := .args.applications | default list }}
  {{- if kindIs "map" $listed }}
    {{- $listed = keys $listed }}
  {{- end }}
  {{- range $listed }}
    {{- if not (has . $names) }}
      {{- fail (printf "applications: the gateway lists '%v', and no application has that name" .) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
