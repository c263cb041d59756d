{{- if not .Values.etcd.endpoints }}
apiVersion: v1
kind: Service
metadata:
  {{- include "warmroute.metadata" (list . "etcd") | nindent 2 }}
spec:
  selector:
    {{- include "warmroute.selector" (list . "etcd") | nindent 4 }}
  ports:
    - {name: client, port: 2379, targetPort: client}
---
# etcd holds only leased membership, which workers write again when it comes back empty. So it needs no disk,
# and the chart needs no storage class.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmroute.metadata" (list . "etcd") | nindent 2 }}
spec:
  replicas: 1
  # Two pods at once would be two separate stores behind one Service.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "warmroute.selector" (list . "etcd") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "warmroute.selector" (list . "etcd") | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # etcd reads every ETCD_* variable as a flag.
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      containers:
        - name: etcd
          image: {{ .Values.etcd.image | quote }}
          command:
            - etcd
            - --data-dir=/data/etcd
            - --listen-client-urls=http://0.0.0.0:2379
            - --advertise-client-urls={{ include "warmroute.etcdEndpoints" . }}
            - --listen-peer-urls=http://127.0.0.1:2380
            - --auto-compaction-retention=1h
          ports:
            - {name: client, containerPort: 2379}
          readinessProbe:
            httpGet: {path: /health, port: client}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: client}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.etcd.resources }}
          securityContext:
            {{- include "warmroute.containerSecurity" . | nindent 12 }}
            runAsUser: 65532
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {name: data, emptyDir: {}}
{{- end }}
