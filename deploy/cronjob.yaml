apiVersion: batch/v1
kind: CronJob
metadata:
  name: lance-cuvs
spec:
  schedule: "0 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      activeDeadlineSeconds: 72000  # or one pod that hangs would forbid every later night
      backoffLimit: 1
      template:
        spec:
          restartPolicy: Never
          tolerations:
            - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
          containers:
            - name: index
              image: lance-cuvs  # the name that you pushed it under
              args:
                - index
                - --all
                - --namespace=rest
                - --namespace-option=uri=$(CATALOG_URI)
                - --namespace-option=header.Authorization=Bearer $(CATALOG_TOKEN)
                - --metric=cosine
                - --rebuild-if-needed
                - --verbose
              env:
                - name: LANCE_CUVS_BACKEND
                  value: gpu  # fail, rather than spend hours on the CPU
              envFrom:
                - secretRef:
                    name: lance-cuvs  # CATALOG_URI, CATALOG_TOKEN, and any AWS_* variables
              resources:
                limits:
                  memory: 16Gi
                  nvidia.com/gpu: 1
              securityContext:
                readOnlyRootFilesystem: true
                runAsNonRoot: true
              volumeMounts:
                - name: scratch
                  mountPath: /tmp
          volumes:
            - name: scratch
              emptyDir: {}
