# Build and push the image, name it below, make the secret, and apply this file:
#   kubectl create secret generic demur --from-literal=database=postgresql://USER:PASSWORD@HOST/NAME \
#       --from-literal=admin-key="$(openssl rand -hex 32)"
apiVersion: apps/v1
kind: Deployment
metadata:
  name: demur
spec:
  selector:
    matchLabels: { app: demur }
  # A new pod may change the database's schema, so the old ones stop first.
  strategy: { type: Recreate }
  template:
    metadata:
      labels: { app: demur }
    spec:
      # A service named demur would otherwise set DEMUR_PORT to tcp://ADDRESS:PORT.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The pause below, DEMUR_SHUTDOWN_SECONDS, and time to close the database.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: demur
          image: demur:0.1.0
          ports:
            - { name: http, containerPort: 8000 }
          env:
            - name: DEMUR_DATABASE
              valueFrom:
                secretKeyRef: { name: demur, key: database }
            - { name: DEMUR_ADMIN_KEY_FILE, value: /run/demur/admin-key }
            - name: NAMESPACE
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
            # Add the name that your ingress answers to.
            - name: DEMUR_ALLOWED_HOSTS
              value: demur,demur.$(NAMESPACE),demur.$(NAMESPACE).svc,demur.$(NAMESPACE).svc.cluster.local
            - { name: DEMUR_LOG_FORMAT, value: json }
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { cpu: "2", memory: 4Gi }
          # A pod gets no traffic until it has read the database. An upgrade may take an hour.
          startupProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            failureThreshold: 1800
          # Not /readyz: all pods lose the database together. They can still say when to retry.
          readinessProbe:
            httpGet: { path: /livez, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /livez, port: http }
            timeoutSeconds: 10
          lifecycle:
            # Requests still arrive for a moment after a pod is told to stop.
            preStop:
              exec: { command: [sleep, "5"] }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: uploads, mountPath: /tmp }
            - { name: admin-key, mountPath: /run/demur, readOnly: true }
      volumes:
        - name: uploads
          emptyDir: { sizeLimit: 2Gi }
        - name: admin-key
          secret:
            secretName: demur
            items: [{ key: admin-key, path: admin-key }]
---
apiVersion: v1
kind: Service
metadata:
  name: demur
spec:
  selector: { app: demur }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: demur
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: demur }
  minReplicas: 2
  maxReplicas: 6
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 80 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: demur
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: demur }
