apiVersion: v1
kind: Namespace
metadata:
  name: windward
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Tasks have their own namespace. A pod can mount any Secret in its namespace, and tasks must not read the servers' Secret.
apiVersion: v1
kind: Namespace
metadata:
  name: windward-tasks
  labels:
    pod-security.kubernetes.io/enforce: baseline
