# This Job runs one training on four pods. After a failure, stepwatch restarts the training in all four pods together,
# and the pods themselves keep running. The image must contain stepwatch.
#
# Before you apply this file, create the service account, and the secret by which the pods recognise each other:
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
  # If stepwatch finds a bad node, it exits with 75, and Kubernetes creates the pods again, off that node. New pods
  # would not help after 124, which means that the job has hung and stepwatch has given up, or after 125, which means a
  # wrong flag or a failure of stepwatch itself. Those two exit codes therefore fail the Job.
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
