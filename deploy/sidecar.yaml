# A job with a mount of its own at /mnt/mdsfs/corpus. It needs Kubernetes 1.29 or later.
# Set the two images, the source, the cache and the trainer's command.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      restartPolicy: Never
      # The trainer has this long for its last checkpoint. The mount serves until it has ended.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false
      initContainers:
        # Sidecars stop in reverse order, so this one stops last. If mdsfs was killed, it removes
        # the dead mount, on which kubelet would fail for ever to remove the pod's volume.
        - name: unmount
          image: example.com/mdsfs:1
          restartPolicy: Always
          command: [sh, -c, 'trap "umount -lc /mnt/mdsfs/corpus; exit 0" TERM; sleep infinity & wait']
          securityContext: {privileged: true}
          resources:
            requests: {memory: 16Mi}
          volumeMounts:
            - {name: mounts, mountPath: /mnt/mdsfs, mountPropagation: Bidirectional}
        - name: mdsfs
          image: example.com/mdsfs:1
          restartPolicy: Always
          # mkdir fails on a dead mount, which mdsfs then clears.
          command: [sh, -c, 'mkdir -p "$MDSFS_MOUNTPOINT" 2>/dev/null; exec mdsfs mount --foreground']
          env:
            - {name: MDSFS_SOURCE, value: "s3://bucket/corpus"}
            - {name: MDSFS_MOUNTPOINT, value: /mnt/mdsfs/corpus}
            - {name: MDSFS_ALLOW_OTHER, value: "true"}
            - {name: MDSFS_CACHE_SIZE, value: 20G}
          envFrom:
            - secretRef: {name: mdsfs-credentials}
          # Kubernetes lets only a privileged container pass a mount on.
          securityContext: {privileged: true}
          # There is no memory limit, since the kernel would charge cached shards against it.
          resources:
            requests: {cpu: "1", memory: 1Gi, ephemeral-storage: 21Gi}
          volumeMounts:
            - {name: mounts, mountPath: /mnt/mdsfs, mountPropagation: Bidirectional}
            - {name: cache, mountPath: /var/cache/mdsfs}
            - {name: run, mountPath: /run}
          # The trainer starts once this has passed.
          startupProbe:
            exec: {command: [sh, -c, 'mdsfs status "$MDSFS_MOUNTPOINT"']}
            periodSeconds: 2
            timeoutSeconds: 30
            failureThreshold: 300
          # The relay replaces a failed daemon by itself, and a restart breaks open files. So this
          # probe acts only on a mount that has given no answer for minutes.
          livenessProbe:
            exec: {command: [sh, -c, 'stat -f "$MDSFS_MOUNTPOINT"']}
            periodSeconds: 60
            timeoutSeconds: 50
            failureThreshold: 3
      containers:
        - name: train
          image: example.com/trainer:1
          command: [python, train.py, /mnt/mdsfs/corpus]
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            # Before containerd 1.7, this profile forbids the loader's direct reads, so it is slower.
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            # The mount point's parent, so that the trainer also sees a mount that is made later.
            - {name: mounts, mountPath: /mnt/mdsfs, mountPropagation: HostToContainer, readOnly: true}
      volumes:
        - name: mounts
          emptyDir: {}
        - name: cache  # A hostPath on local NVMe would outlive the pod.
          emptyDir: {}
        - name: run  # Remembers the version being served, so that a restart cannot serve another.
          emptyDir: {medium: Memory}
