apiVersion: v1
kind: Namespace
metadata:
  name: windward
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Apart, since whoever can make a pod can mount any Secret of its namespace, and the servers' is not for tasks.
apiVersion: v1
kind: Namespace
metadata:
  name: windward-tasks
  labels:
    pod-security.kubernetes.io/enforce: baseline
