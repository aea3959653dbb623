apiVersion: v1
kind: Secret
metadata: {name: login}
stringData: {password: made-up}
---
apiVersion: v1
kind: Pod
metadata: {name: client}
spec:
  containers:
    - name: main
      command: [client, "--password=$(PASSWORD)"]
      env:
        - name: PASSWORD
          valueFrom: {secretKeyRef: {name: login, key: password}}
