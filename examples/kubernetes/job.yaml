# This Job has four pods, whose trainings restart together inside the same pods. The image must contain stepwatch.
# Run these commands first:
#
#   kubectl apply -f rbac.yaml
#   kubectl create secret generic train-stepwatch --from-literal secret="$(openssl rand -hex 16)"
apiVersion: v1
kind: Service
metadata: {name: train}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 12
  podReplacementPolicy: Failed
  # Exit code 75 means a bad node, so the pods are created again elsewhere. The Job fails on 124, which is a hang that
  # no restart has helped, and on 125, which is an error of stepwatch itself.
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: {containerName: train, operator: In, values: [124, 125]}
  template:
    spec:
      serviceAccountName: stepwatch
      subdomain: train
      restartPolicy: Never
      containers:
        - name: train
          image: your-image
          command: [stepwatch, --nodes, "4", --leader, "train-0.train:29400", --cordon, drain, --job-id, train]
          args: [torchrun, --nnodes, "4", --nproc-per-node, gpu,
                 --rdzv-backend, c10d, --rdzv-endpoint, "train-0.train:29500", train.py]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: STEPWATCH_SECRET
              valueFrom: {secretKeyRef: {name: train-stepwatch, key: secret}}
          resources:
            limits: {nvidia.com/gpu: 8}
