{{/* What the release's objects are named after. With a suffix it has to fit a StatefulSet's name. */}}
{{- define "warmroute.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- hasPrefix "warmroute" $name | ternary $name (printf "warmroute-%s" $name) | trunc 40 | trimSuffix "-" -}}
{{- end -}}

{{/* Takes (list $ component). */}}
{{- define "warmroute.selector" -}}
app.kubernetes.io/name: warmroute
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end -}}

{{/* Takes (list $ component). */}}
{{- define "warmroute.metadata" -}}
name: {{ include "warmroute.name" (index . 0) }}-{{ index . 1 }}
namespace: {{ (index . 0).Release.Namespace | quote }}
labels:
  {{- include "warmroute.selector" . | nindent 2 }}
{{- end -}}

{{/* Takes (list $ part). A tag of digits can arrive as a number. */}}
{{- define "warmroute.image" -}}
{{- $root := index . 0 -}}
{{- $tag := $root.Values.image.tag | default $root.Chart.AppVersion -}}
{{- $tag = kindIs "string" $tag | ternary $tag (int64 $tag) -}}
{{- printf "%s/warmroute-%s:%v" (trimSuffix "/" $root.Values.image.registry) (index . 1) $tag -}}
{{- end -}}

{{- define "warmroute.etcdEndpoints" -}}
{{- if and .Values.etcd.secretName (not .Values.etcd.endpoints) -}}
{{- fail "etcd.secretName is for an etcd of your own, since the chart's has no TLS and no users: set etcd.endpoints too" -}}
{{- end -}}
{{- join "," .Values.etcd.endpoints | default (printf "http://%s-etcd.%s.svc:2379" (include "warmroute.name" .) .Release.Namespace) -}}
{{- end -}}

{{- define "warmroute.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
runAsNonRoot: true
seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{/* Takes (list $ component). */}}
{{- define "warmroute.spread" -}}
podAntiAffinity:
  preferredDuringSchedulingIgnoredDuringExecution:
    - weight: 100
      podAffinityTerm:
        topologyKey: kubernetes.io/hostname
        labelSelector:
          matchLabels:
            {{- include "warmroute.selector" . | nindent 12 }}
{{- end -}}

{{- define "warmroute.watchedNamespaces" -}}
{{- with .Values.watchNamespaces -}}
{matchExpressions: [{key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}]}
{{- else -}}
{}
{{- end -}}
{{- end -}}
