# This file creates a service account with exactly the rights that "--cordon drain" needs to take a bad node out of the
# cluster. Without that flag, stepwatch needs no rights.
apiVersion: v1
kind: ServiceAccount
metadata: {name: stepwatch, namespace: default}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: stepwatch-cordon}
rules:
  # "patch" lets stepwatch cordon a node. "list" lets it count the nodes that the job has cordoned, for --max-cordons.
  - {apiGroups: [""], resources: [nodes], verbs: [list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: stepwatch-cordon}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stepwatch-cordon}
subjects: [{kind: ServiceAccount, name: stepwatch, namespace: default}]
---
# stepwatch posts an Event at each cordon. Events about nodes belong to the namespace "default", wherever the job runs.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: stepwatch-events, namespace: default}
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: stepwatch-events, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: stepwatch-events}
subjects: [{kind: ServiceAccount, name: stepwatch, namespace: default}]
