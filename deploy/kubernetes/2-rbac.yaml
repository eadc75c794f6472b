apiVersion: v1
kind: ServiceAccount
metadata:
  name: windward
  namespace: windward
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: windward
  namespace: windward-tasks
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: windward
  namespace: windward-tasks
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: windward
subjects:
  - kind: ServiceAccount
    name: windward
    namespace: windward
