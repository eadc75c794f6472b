def pod_mutation_hook(pod):
    from kubernetes.client import V1EnvVar

    pod.spec.containers[0].env.append(V1EnvVar(name="TEAM", value="data"))
