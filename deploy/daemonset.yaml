# Mounts one dataset at /var/lib/mdsfs/corpus on every node, for all of the node's pods.
# Set the image, the source and the cache. docs/clusters.md shows how a pod reads the mount.

# GKE admits pods of this priority only to a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: mdsfs-corpus
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: mdsfs-corpus
spec:
  selector:
    matchLabels: {app: mdsfs-corpus}
  # Replacing a pod breaks the files that are open on its node. So a change reaches a node only
  # when you delete the pod there, between jobs.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app: mdsfs-corpus}
    spec:
      # Evicting this pod would stop every job on the node.
      priorityClassName: system-node-critical
      tolerations:
        - {operator: Exists}
      # The loader reads directly only in the mount's network namespace.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: mdsfs
          image: example.com/mdsfs:1
          # mkdir fails on a dead mount, which mdsfs then clears.
          command: [sh, -c, 'mkdir -p "$MDSFS_MOUNTPOINT" 2>/dev/null; exec mdsfs mount --foreground']
          env:
            - {name: MDSFS_SOURCE, value: "s3://bucket/corpus"}
            - {name: MDSFS_MOUNTPOINT, value: /mnt/mdsfs/corpus}
            - {name: MDSFS_ALLOW_OTHER, value: "true"}
            - {name: MDSFS_CACHE_SIZE, value: 100G}
          envFrom:
            - secretRef: {name: mdsfs-credentials}
          # Kubernetes lets only a privileged container pass a mount on.
          securityContext: {privileged: true}
          # There is no memory limit, since the kernel would charge cached shards against it.
          resources:
            requests: {cpu: "1", memory: 1Gi}
          volumeMounts:
            - {name: mounts, mountPath: /mnt/mdsfs, mountPropagation: Bidirectional}
            - {name: cache, mountPath: /var/cache/mdsfs}
            - {name: run, mountPath: /run}
          startupProbe:
            exec: {command: [sh, -c, 'mdsfs status "$MDSFS_MOUNTPOINT"']}
            periodSeconds: 2
            timeoutSeconds: 30
            failureThreshold: 300
          readinessProbe:
            exec: {command: [sh, -c, 'mdsfs status "$MDSFS_MOUNTPOINT"']}
            periodSeconds: 30
            timeoutSeconds: 30
          # The relay replaces a failed daemon by itself, and a restart breaks open files. So this
          # probe acts only on a mount that has given no answer for minutes.
          livenessProbe:
            exec: {command: [sh, -c, 'stat -f "$MDSFS_MOUNTPOINT"']}
            periodSeconds: 60
            timeoutSeconds: 50
            failureThreshold: 3
      volumes:
        - name: mounts  # On GKE's nodes, /mnt is read-only.
          hostPath: {path: /var/lib/mdsfs, type: DirectoryOrCreate}
        - name: cache  # Put it on local NVMe.
          hostPath: {path: /var/cache/mdsfs, type: DirectoryOrCreate}
        - name: run  # Remembers the version being served, so that a restart cannot serve another.
          emptyDir: {medium: Memory}
