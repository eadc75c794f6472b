# The template for task pods. The servers read it for every pod, so a change needs no restart.
apiVersion: v1
kind: ConfigMap
metadata:
  name: windward-pod-template
  namespace: windward
data:
  pod.yaml: |
    apiVersion: v1
    kind: Pod
    metadata:
      labels:
        app.kubernetes.io/name: windward
        app.kubernetes.io/component: task
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    spec:
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: base
          # Use the same image as the servers.
          image: registry.example.com/windward:0.1.0
          resources:
            requests:
              cpu: 250m
              memory: 256Mi
            limits:
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
