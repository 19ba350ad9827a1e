# A plain Prometheus rule file. With metrics.alerts.enabled the chart installs it as a PrometheusRule.
groups:
- name: gpuslice-node
  rules:
  - alert: GpusliceGpuSick
    expr: max by (node, gpu, reason) (gpuslice_gpu_out_of_service{state="sick"})
    for: 2m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.gpu }} of {{ $labels.node }} is unhealthy ({{ $labels.reason }})"
      description: >-
        The GPU takes no new claims, and returns to service by itself once the fault has cleared. The GpuSick
        event in `kubectl describe node {{ $labels.node }}` says what to do.
  - alert: GpusliceNodeMisconfigured
    expr: >-
      count by (node, reason) (gpuslice_gpu_out_of_service{state="withheld",
      reason=~"DriverFilesMissing|ComputeMode|SELinuxLabelFailed|RuntimeExposesGPUs"})
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.node }} cannot prepare or enforce slices, and withholds GPUs ({{ $labels.reason }})"
      description: >-
        `gpuslice doctor` names the setting to change. Running pods carry on, and the GPUs return by
        themselves afterwards.
  - alert: GpusliceGpusWithheld
    expr: >-
      count by (node, reason) (gpuslice_gpu_out_of_service{state="withheld",
      reason=~"DevicePlugin|OtherDRADriver|DriverUpgrade"})
    for: 2h
    labels: {severity: info}
    annotations:
      summary: "{{ $labels.node }} has withheld its GPUs for two hours ({{ $labels.reason }})"
      description: >-
        Finish the driver upgrade, or stop the other software that hands out these GPUs. `gpuslice doctor`
        says which.
  - alert: GpusliceAgentDown
    expr: max by (node) (gpuslice_agent_up) == 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "The agent of {{ $labels.node }} does not answer"
      description: >-
        No new slice starts there, and guarantees of time are not kept. Read the log of the agent container
        in the node's gpuslice-node pod, then delete that pod. Running slices carry on.
  - alert: GpuslicePrepareFailing
    expr: sum by (node, reason) (increase(gpuslice_prepare_failures_total{reason!="InvalidClaim"}[5m])) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "Pods cannot get their GPUs on {{ $labels.node }} ({{ $labels.reason }})"
      description: >-
        `kubectl get events -A --field-selector reason=FailedPrepareDynamicResources` gives the cause and
        the fix. To keep new pods away meanwhile, run `gpuslice drain {{ $labels.node }} all`.
  - alert: GpusliceUnprepareFailing
    expr: sum by (node, reason) (increase(gpuslice_unprepare_failures_total[5m])) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "Pods cannot terminate on {{ $labels.node }} ({{ $labels.reason }})"
      description: >-
        The pods stay Terminating and keep their slices. Read the log of the plugin container in the node's
        gpuslice-node pod, and check that the node's disks can be written.
  - alert: GpusliceBreach
    expr: sum by (node, gpu, reason) (gpuslice_gpu_breaches) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.gpu }} of {{ $labels.node }} is used in a way that no claim allows ({{ $labels.reason }})"
      description: >-
        The GPU's other slices may not get their guarantees. `kubectl describe node {{ $labels.node }}` names
        the pod or the process. Stop it, or set plugin.evict in the chart.
  - alert: GpusliceSliceIdle
    expr: max by (namespace, claim) (gpuslice_slice_idle_seconds unless gpuslice_slice_suspended == 1) > 8 * 3600
    labels: {severity: info}
    annotations:
      summary: "Claim {{ $labels.namespace }}/{{ $labels.claim }} has run nothing on a GPU for eight hours"
      description: >-
        The claim's GPU time is lent to others, but its memory is not. See `gpuslice top -n
        {{ $labels.namespace }}`, and ask its owner to end it or to shrink it with `gpuslice resize`.
        An idle policy in its queue would suspend it.
  - alert: GpusliceSuspendFailing
    expr: >-
      sum by (node, result) (increase(gpuslice_suspend_results_total{result=~"CheckpointFailed|NodeTrouble"}[1h])) > 2
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.node }} fails to suspend slices ({{ $labels.result }})"
      description: >-
        The slices run on, and keep their room. `gpuslice doctor` names them, and the log of the agent
        container in the node's gpuslice-node pod has the driver's error.

# The chart leaves this group out when the controller is turned off.
- name: gpuslice-controller
  rules:
  - alert: GpusliceNoLeader
    expr: absent(gpuslice_controller_leader == 1)
    for: 3m
    labels: {severity: critical}
    annotations:
      summary: No gpuslice controller is allocating
      description: >-
        Running pods carry on, but new GPU pods wait. Run `gpuslice doctor`, and read the logs of the
        Deployment gpuslice-controller. If all is well there, Prometheus is not scraping it.
  - alert: GpusliceLeaderFlapping
    expr: sum(increase(gpuslice_controller_terms_total[30m])) > 4
    labels: {severity: warning}
    annotations:
      summary: The gpuslice controller keeps losing its Lease
      description: >-
        Each change of leader delays new pods. Check the API server's latency, and that the controller is
        not short of CPU; see controller.resources in the chart.
  - alert: GpuslicePluginDown
    expr: max by (node) (gpuslice_plugin_down)
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "The plugin of {{ $labels.node }} is not ready"
      description: >-
        The node gets no new GPU pods, and those it has cannot terminate. `gpuslice doctor` says why its
        gpuslice-node pod is not ready.
  - alert: GpusliceCertificateExpiring
    expr: min(gpuslice_webhook_certificate_expiry_timestamp_seconds) - time() < 30 * 86400
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: The certificate of gpuslice's webhook expires within 30 days
      description: >-
        It should have been renewed by now. Read the controller's log, and check that it may still patch the
        Secret gpuslice-webhook and the MutatingWebhookConfiguration gpuslice.
  - alert: GpusliceQueueBelowGuarantee
    expr: >-
      max by (queue) (gpuslice_queue_guaranteed_gpus - gpuslice_queue_used_gpus) >= 1
      and on (queue) gpuslice_queue_waiting_pods{reason=~"NoFit|WaitingInLine|MakingRoom|EvictionBlocked"}
    for: 30m
    labels: {severity: warning}
    annotations:
      summary: "GPUQueue {{ $labels.queue }} has pending pods, and uses less than its guarantee"
      description: >-
        Run `gpuslice queues`, then `gpuslice why` on a pod that waits. Usually a disruption budget protects
        a borrower, the pod fits no node, or the guarantees add up to more than the cluster has.
  - alert: GpusliceWakeWaiting
    expr: max by (queue) (gpuslice_queue_longest_wake_wait_seconds) > 30 * 60
    labels: {severity: warning}
    annotations:
      summary: "In GPUQueue {{ $labels.queue }}, a CUDA call has waited half an hour for its suspended slice"
      description: >-
        Its program hangs meanwhile. `gpuslice doctor` names the claim, and `gpuslice why` on its pod says what
        it waits for. Usually the queue is at its limit, or too many busy slices take turns on one GPU.
  - alert: GpusliceQueueInvalid
    expr: max by (queue) (gpuslice_queue_valid) == 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "GPUQueue {{ $labels.queue }} is not in force as written"
      description: "`kubectl describe gpuqueue {{ $labels.queue }}` says what to change."
  - alert: GpusliceUsageNotSaved
    expr: time() - max(gpuslice_usage_saved_timestamp_seconds) > 600
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: The gpuslice controller has stored no usage for twenty minutes
      description: >-
        What is not stored is lost with the next change of leader. Read the controller's log, and run
        `helm upgrade` to put the chart's roles and CRDs back.

- name: gpuslice
  rules:
  - alert: GpusliceApiErrors
    expr: >-
      sum by (component) (rate(gpuslice_api_requests_total{code=~"0|401|403|5.."}[10m]))
      / sum by (component) (rate(gpuslice_api_requests_total[10m])) > 0.1
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "Over a tenth of the gpuslice {{ $labels.component }}'s requests to the API server fail"
      description: >-
        Read that component's log. For 401 or 403, run `helm upgrade` to put the chart's roles back; otherwise
        check the API server and the network.
  - alert: GpusliceErrors
    expr: sum by (component, node) (increase(gpuslice_errors_total[10m])) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "The gpuslice {{ $labels.component }} keeps logging errors"
      description: >-
        Read that component's log. An error with a traceback is a bug in gpuslice, so please report it.
  - alert: GpusliceNotScraped
    expr: up{job=~"gpuslice-(node|controller)"} == 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "Prometheus cannot scrape {{ $labels.job }} at {{ $labels.instance }}"
      description: >-
        The other alerts cannot fire for that pod. Check that it runs, and that no NetworkPolicy keeps
        Prometheus from its port 9400.
