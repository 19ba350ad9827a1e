{{- if .Values.controller.enabled }}
{{- /* A rule, and not a pattern, since the API server would answer with the bare pattern. */}}
{{- $duration := "([0-9]{1,9}([.][0-9]{1,9})?[dhms]){1,4}" }}
{{- $noDuration := "it is not a duration. Use the units d, h, m and s, as in 90s, 30m or 1h30m" }}
# A template, since Helm never upgrades what is in crds/. It is kept on uninstall, and with it the queues.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuqueues.gpuslice.dev
  labels:
    {{- include "gpuslice.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: gpuslice.dev
  scope: Cluster
  names: {kind: GPUQueue, plural: gpuqueues, singular: gpuqueue, shortNames: [gq]}
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources: {status: {}}
    additionalPrinterColumns:
    - {name: Parent, type: string, jsonPath: .spec.parent}
    - {name: Guarantee, type: number, jsonPath: .spec.guarantee}
    - {name: Limit, type: number, jsonPath: .spec.limit}
    - {name: Weight, type: integer, jsonPath: .spec.weight}
    - {name: Used, type: number, jsonPath: .status.used}
    - {name: Borrowed, type: number, jsonPath: .status.borrowed}
    - {name: Waiting, type: integer, jsonPath: .status.waiting}
    - {name: Valid, type: string, jsonPath: '.status.conditions[?(@.type=="Valid")].status'}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    - {name: Past, type: number, jsonPath: .status.standing.pastBorrowed, priority: 1}
    - {name: Spent, type: number, jsonPath: .status.budget.spentGpuHours, priority: 1}
    - {name: Namespaces, type: string, jsonPath: .spec.namespaces, priority: 1}
    schema:
      openAPIV3Schema:
        description: A team's share of the cluster's GPUs.
        type: object
        x-kubernetes-validations:
        - rule: "!has(self.spec.parent) || self.spec.parent != self.metadata.name"
          message: a queue cannot be its own parent. Name another, or leave spec.parent out
        properties:
          metadata: {type: object}
          spec:
            type: object
            default: {}
            x-kubernetes-validations:
            - rule: "!has(self.limit) || !has(self.guarantee) || self.guarantee <= self.limit"
              message: the guarantee is above the limit. Lower the first or raise the second
            - rule: >-
                !has(self.limit) || !has(self.models) ||
                self.models.all(model, !has(model.guarantee) || model.guarantee <= self.limit)
              message: a model's guarantee is above the queue's limit. Lower the first or raise the second
            properties:
              namespaces:
                description: The namespaces that may use the queue.
                type: array
                maxItems: 1000
                x-kubernetes-list-type: set
                items: {type: string, maxLength: 63, pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?$'}
              namespaceSelector:
                description: Selects more namespaces that may use the queue, by their labels. {} selects all.
                type: object
                properties:
                  matchLabels:
                    type: object
                    maxProperties: 32
                    additionalProperties: {type: string, maxLength: 63}
                  matchExpressions:
                    type: array
                    maxItems: 32
                    items:
                      type: object
                      required: [key, operator]
                      x-kubernetes-validations:
                      - rule: "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)"
                        message: In and NotIn need values, and Exists and DoesNotExist take none
                      properties:
                        key: {type: string, maxLength: 317}
                        operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                        values: {type: array, maxItems: 1000, items: {type: string, maxLength: 63}}
              guarantee:
                description: >-
                  The number of GPUs that the queue can always have, by reclaiming them from borrowers.
                  Fractions are allowed.
                type: number
                minimum: 0
                maximum: 1000000
              limit:
                description: The most GPUs that the queue may use, even by borrowing. The default is no limit.
                type: number
                minimum: 0
                maximum: 1000000
              models:
                description: Guarantees and limits for single GPU models. They count within the queue's own.
                type: array
                maxItems: 64
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys: [name]
                items:
                  type: object
                  required: [name]
                  x-kubernetes-validations:
                  - rule: "!has(self.limit) || !has(self.guarantee) || self.guarantee <= self.limit"
                    message: the guarantee is above the limit. Lower the first or raise the second
                  properties:
                    name:
                      description: Whole words of the productName, such as A100, L4 or "H100 NVL".
                      type: string
                      minLength: 1
                      maxLength: 64
                    guarantee: {type: number, minimum: 0, maximum: 1000000}
                    limit: {type: number, minimum: 0, maximum: 1000000}
              weight:
                description: The queue's share of idle GPUs, relative to the weights of its siblings.
                type: integer
                default: 1
                minimum: 1
                maximum: 1000000
              parent:
                description: A queue whose guarantee and limit cover this one and its siblings together.
                type: string
                maxLength: 253
              minRunTime:
                description: >-
                  How long a workload of the queue runs before the GPUs that it borrows can be reclaimed,
                  such as 90s or 1h30m.
                type: string
                maxLength: 80
                x-kubernetes-validations:
                - rule: "self.matches('^{{ $duration }}$')"
                  message: {{ $noDuration }}
              maxRunTime:
                description: >-
                  How long a pod or gang of the queue may run before it is ended, such as 12h or 7d, or never.
                  The default is the parent's.
                type: string
                maxLength: 80
                x-kubernetes-validations:
                - rule: "self.matches('^(never|{{ $duration }})$')"
                  message: {{ $noDuration }}, or never
                - rule: "!self.matches('^[0.dhms]+$')"
                  message: a maxRunTime of zero would end every pod. Give a longer one, or never
              budget:
                description: >-
                  The GPU hours that the queue and those below it may hold in a period. After that, they start
                  work only within the guarantee.
                type: object
                required: [gpuHours, period]
                properties:
                  gpuHours: {type: number, minimum: 0, maximum: 1000000000}
                  period:
                    description: A week begins on Monday and a month on its first day, at 00:00 UTC.
                    type: string
                    enum: [week, month]
              idle:
                description: >-
                  What happens to a slice or a whole GPU that makes no CUDA call. The default is the parent's,
                  or nothing.
                type: object
                required: [after]
                properties:
                  after:
                    description: How long it must have been idle, such as 30m.
                    type: string
                    maxLength: 80
                    x-kubernetes-validations:
                    - rule: "self.matches('^{{ $duration }}$')"
                      message: {{ $noDuration }}
                    - rule: "!self.matches('^[0.dhms]+$')"
                      message: after zero seconds every slice would be idle. Give a longer time
                  action:
                    description: Whether its pod is only warned, or is then suspended or evicted.
                    type: string
                    enum: [warn, suspend, evict]
                    default: warn
                  oversubscription:
                    description: >-
                      The most memory that the queue's slices may have on one GPU, suspended or not, as a
                      multiple of the GPU's. The default is 1.
                    type: number
                    minimum: 1
                    maximum: 16
                  turn:
                    description: >-
                      How long a busy slice runs on an oversubscribed GPU before one that waits may take its
                      room. The default is 5m.
                    type: string
                    maxLength: 80
                    x-kubernetes-validations:
                    - rule: "self.matches('^{{ $duration }}$')"
                      message: {{ $noDuration }}
                    - rule: "!self.matches('^[0.dhms]+$')"
                      message: with turns of zero seconds no slice would run. Give a longer time
                x-kubernetes-validations:
                - rule: "self.action == 'suspend' || !(has(self.oversubscription) || has(self.turn))"
                  message: only suspended slices can take turns. Set action to suspend, or leave out oversubscription and turn
              reclaim:
                description: >-
                  What happens to the queue's borrowed work when another queue takes the GPUs back. The default
                  is the parent's, or eviction.
                type: object
                properties:
                  action:
                    type: string
                    enum: [evict, suspend]
                    default: evict
                  evictAfter:
                    description: >-
                      How long a suspended borrower may wait for its room before it is evicted. The default is 1h.
                    type: string
                    maxLength: 80
                    x-kubernetes-validations:
                    - rule: "self.matches('^{{ $duration }}$')"
                      message: {{ $noDuration }}
                    - rule: "!self.matches('^[0.dhms]+$')"
                      message: a borrower would be evicted at once. Give a longer time, or set action to evict
          status:
            type: object
            properties:
              standing:
                description: Where the queue stands among those that want idle GPUs.
                type: object
                properties:
                  pastBorrowed: {type: number, description: The decayed average of the GPUs that it has borrowed.}
                  score:
                    description: What it borrows now plus that average, for its weight. The least goes first.
                    type: number
                  turn: {type: integer, description: "Its place among the queues that wait, up to 20."}
                  reason: {type: string, description: "Why it has that turn, or none."}
              budget:
                type: object
                properties:
                  gpuHours: {type: number}
                  period: {type: string}
                  spentGpuHours: {type: number, description: The GPU hours held in this period.}
                  renews: {type: string, description: When the next period begins.}
                  exhausted: {type: boolean}
              used: {type: number, description: The GPUs charged to this queue and to the queues below it.}
              borrowed: {type: number, description: The GPUs in use beyond the queue's guarantee.}
              waiting: {type: integer, description: The number of pending workloads. A gang counts as one.}
              conditions:
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys: [type]
                items:
                  type: object
                  required: [type, status]
                  properties:
                    type: {type: string}
                    status: {type: string}
                    reason: {type: string}
                    message: {type: string}
                    lastTransitionTime: {type: string, format: date-time}
{{- end }}
