apiVersion: apps/v1
kind: Deployment
metadata:
  name: windward
  namespace: windward
spec:
  replicas: 2
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: windward
      app.kubernetes.io/component: server
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: windward
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *labels
      containers:
        - name: server
          # Your image, with the DAG files in /opt/windward/dags.
          image: registry.example.com/windward:0.1.0
          env:
            - name: WINDWARD__API__HOST
              value: 0.0.0.0
            - name: WINDWARD__API__BASE_URL
              value: http://windward.windward.svc:8080
            - name: WINDWARD__CORE__EXECUTOR
              value: KubernetesExecutor
            - name: WINDWARD__KUBERNETES_EXECUTOR__NAMESPACE
              value: windward-tasks
            - name: WINDWARD__KUBERNETES_EXECUTOR__POD_TEMPLATE_FILE
              value: /etc/windward/pod.yaml
            - name: WINDWARD__DATABASE__SQL_ALCHEMY_CONN
              valueFrom:
                secretKeyRef: {name: windward, key: database-url}
            - name: WINDWARD__CORE__FERNET_KEY
              valueFrom:
                secretKeyRef: {name: windward, key: fernet-key}
          ports:
            - name: http
              containerPort: 8080
          # The probes do not use /health, which fails on every server while the database is unreachable. Restarting
          # the servers would not help then.
          startupProbe:
            httpGet: &answers {path: /api/v2/version, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: *answers
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: *answers
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests:
              cpu: 500m
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: home, mountPath: /var/lib/windward}
            - {name: tmp, mountPath: /tmp}
            - {name: pod-template, mountPath: /etc/windward, readOnly: true}
      volumes:
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: pod-template, configMap: {name: windward-pod-template}}
---
apiVersion: v1
kind: Service
metadata:
  name: windward
  namespace: windward
spec:
  selector:
    app.kubernetes.io/name: windward
    app.kubernetes.io/component: server
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: windward
  namespace: windward
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: windward
      app.kubernetes.io/component: server
