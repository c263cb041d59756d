apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmroute.metadata" (list . "operator") | nindent 2 }}
spec:
  # There is no leader election, so two must never run at once.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "warmroute.selector" (list . "operator") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "warmroute.selector" (list . "operator") | nindent 8 }}
    spec:
      serviceAccountName: {{ include "warmroute.name" . }}-operator
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "warmroute.image" (list . "operator") | quote }}
          command: [warmroute]
          args:
            - operator
            - {{ printf "--etcd=%s" (include "warmroute.etcdEndpoints" .) | quote }}
            - {{ printf "--frontend-image=%s" (include "warmroute.image" (list . "frontend")) | quote }}
            - {{ printf "--worker-image=%s" (include "warmroute.image" (list . "worker")) | quote }}
            - {{ printf "--log-level=%s" .Values.operator.logLevel | quote }}
            - --health-port=8080
          ports:
            - {name: health, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson .Values.operator.resources }}
          securityContext:
            {{- include "warmroute.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
