# Changes that the comparison lists and that break nothing, such as a CEL rule or a pattern that became looser.
# Each key is a line of the failing test, whole, and its value says why all that was valid is still valid.

? |-
  /spec/audio/resources: the rule is new or changed: !has(self.requests) || !has(self.limits) || ['cpu', 'memory', 'ephemeral-storage'].all(name, !(name in self.requests && name in self.limits) || !isQuantity(string(self.requests[name])) || !isQuantity(string(self.limits[name])) || !quantity(string(self.requests[name])).isGreaterThan(quantity(string(self.limits[name]))))
: &quantities "The rule only gained two ways to pass, for a quantity that its own pattern refuses."
? |-
  /spec/decode/resources: the rule is new or changed: !has(self.requests) || !has(self.limits) || ['cpu', 'memory', 'ephemeral-storage'].all(name, !(name in self.requests && name in self.limits) || !isQuantity(string(self.requests[name])) || !isQuantity(string(self.limits[name])) || !quantity(string(self.requests[name])).isGreaterThan(quantity(string(self.limits[name]))))
: *quantities
? |-
  /spec/gateway/resources: the rule is new or changed: !has(self.requests) || !has(self.limits) || ['cpu', 'memory', 'ephemeral-storage'].all(name, !(name in self.requests && name in self.limits) || !isQuantity(string(self.requests[name])) || !isQuantity(string(self.limits[name])) || !quantity(string(self.requests[name])).isGreaterThan(quantity(string(self.limits[name]))))
: *quantities
? |-
  /spec/prefill/resources: the rule is new or changed: !has(self.requests) || !has(self.limits) || ['cpu', 'memory', 'ephemeral-storage'].all(name, !(name in self.requests && name in self.limits) || !isQuantity(string(self.requests[name])) || !isQuantity(string(self.limits[name])) || !quantity(string(self.requests[name])).isGreaterThan(quantity(string(self.limits[name]))))
: *quantities
? |-
  /spec/visual/resources: the rule is new or changed: !has(self.requests) || !has(self.limits) || ['cpu', 'memory', 'ephemeral-storage'].all(name, !(name in self.requests && name in self.limits) || !isQuantity(string(self.requests[name])) || !isQuantity(string(self.limits[name])) || !quantity(string(self.requests[name])).isGreaterThan(quantity(string(self.limits[name]))))
: *quantities

? |-
  /spec/audio/resources/limits/*: only ["write a fraction in quotes or with a unit, as '0.5' or 500m"] are now allowed
: &fractions "This is one branch of an anyOf. Every string and integer passes the other, `multipleOf: 1`."
? |-
  /spec/audio/resources/requests/*: only ["write a fraction in quotes or with a unit, as '0.5' or 500m"] are now allowed
: *fractions
? |-
  /spec/decode/resources/limits/*: only ["write a fraction in quotes or with a unit, as '0.5' or 500m"] are now allowed
: *fractions
? |-
  /spec/decode/resources/requests/*: only ["write a fraction in quotes or with a unit, as '0.5' or 500m"] are now allowed
: *fractions
? |-
  /spec/gateway/resources/limits/*: only ["write a fraction in quotes or with a unit, as '0.5' or 500m"] are now allowed
: *fractions
? |-
  /spec/gateway/resources/requests/*: only ["write a fraction in quotes or with a unit, as '0.5' or 500m"] are now allowed
: *fractions
? |-
  /spec/prefill/resources/limits/*: only ["write a fraction in quotes or with a unit, as '0.5' or 500m"] are now allowed
: *fractions
? |-
  /spec/prefill/resources/requests/*: only ["write a fraction in quotes or with a unit, as '0.5' or 500m"] are now allowed
: *fractions
? |-
  /spec/visual/resources/limits/*: only ["write a fraction in quotes or with a unit, as '0.5' or 500m"] are now allowed
: *fractions
? |-
  /spec/visual/resources/requests/*: only ["write a fraction in quotes or with a unit, as '0.5' or 500m"] are now allowed
: *fractions

? |-
  /spec/gateway/allowedMediaHosts/*: the rule is new or changed: self.matches(r'^((\*\.)?([a-z0-9]([-a-z0-9]*[a-z0-9])?\.)*[a-z]([-a-z0-9]*[a-z0-9])?|((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])\.){3}(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])(/(3[0-2]|[12]?[0-9]))?|((([0-9a-fA-F]{1,4}:){6}|::([0-9a-fA-F]{1,4}:){5}|(([0-9a-fA-F]{1,4}:){0,0}[0-9a-fA-F]{1,4})?::([0-9a-fA-F]{1,4}:){4}|(([0-9a-fA-F]{1,4}:){0,1}[0-9a-fA-F]{1,4})?::([0-9a-fA-F]{1,4}:){3}|(([0-9a-fA-F]{1,4}:){0,2}[0-9a-fA-F]{1,4})?::([0-9a-fA-F]{1,4}:){2}|(([0-9a-fA-F]{1,4}:){0,3}[0-9a-fA-F]{1,4})?::([0-9a-fA-F]{1,4}:){1}|(([0-9a-fA-F]{1,4}:){0,4}[0-9a-fA-F]{1,4})?::([0-9a-fA-F]{1,4}:){0})([0-9a-fA-F]{1,4}:[0-9a-fA-F]{1,4}|((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])\.){3}(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9]))|(([0-9a-fA-F]{1,4}:){0,5}[0-9a-fA-F]{1,4})?::[0-9a-fA-F]{1,4}|(([0-9a-fA-F]{1,4}:){0,6}[0-9a-fA-F]{1,4})?::)(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?)$')
: "The pattern matches every address and block that isIP and isCIDR took."

? |-
  /spec/models: the rule is new or changed: self.exists(a, !a.uri.matches('^(hf|s3|oci|pvc|file)://')) || self.all(a, self.exists_one(b, (has(a.name) ? a.name : a.uri.find('//[^@]*').substring(2)) == (has(b.name) ? b.name : b.uri.find('//[^@]*').substring(2))))
: &stores "A uri may also be s3:// or oci://, and the rules on names pass for a uri that its own rule refuses."
? |-
  /spec/models: the rule is new or changed: self.exists(a, !a.uri.matches('^(hf|s3|oci|pvc|file)://')) || self.all(a, !has(a.transcribeWith) || a.transcribeWith != (has(a.name) ? a.name : a.uri.find('//[^@]*').substring(2)) && self.exists(b, a.transcribeWith == (has(b.name) ? b.name : b.uri.find('//[^@]*').substring(2))))
: *stores
? |-
  /spec/models: the rule is new or changed: self.exists(a, !a.uri.matches('^(hf|s3|oci|pvc|file)://')) || self.all(a, !has(a.speakWith) || a.speakWith != (has(a.name) ? a.name : a.uri.find('//[^@]*').substring(2)) && self.exists(b, a.speakWith == (has(b.name) ? b.name : b.uri.find('//[^@]*').substring(2))))
: *stores
? |-
  /spec/models/*/uri: the rule is new or changed: self.matches(r'^(hf://[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)*/?(@[-A-Za-z0-9_./]+)?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/.*)?|file:///.*|s3://[A-Za-z0-9][-A-Za-z0-9_.]*(/[^/@]+)*/?(@[A-Za-z0-9_][-A-Za-z0-9_.]{0,63})?|oci://[-a-z0-9.]+(:[0-9]{1,5})?(/[a-z0-9][-a-z0-9_.]*)+((:[A-Za-z0-9_][-A-Za-z0-9_.]*(@sha256:[0-9a-f]{64})?|@sha256:[0-9a-f]{64})(/[A-Za-z0-9_][-A-Za-z0-9_.]*)*)?)$')
: *stores

? |-
  /spec/audio: the rule is new or changed: self.nodes < 1 || self.dataParallel * self.tensorParallel % self.nodes == 0
: &nodes "A resource without `nodes` has 1, for which the rule holds."
? |-
  /spec/audio: the rule is new or changed: self.nodes == 1 || !has(self.autoscaling) || !self.autoscaling.external
: *nodes
? |-
  /spec/decode: the rule is new or changed: self.nodes < 1 || self.dataParallel * self.tensorParallel % self.nodes == 0
: *nodes
? |-
  /spec/decode: the rule is new or changed: self.nodes == 1 || !has(self.autoscaling) || !self.autoscaling.external
: *nodes
? |-
  /spec/prefill: the rule is new or changed: self.nodes < 1 || self.dataParallel * self.tensorParallel % self.nodes == 0
: *nodes
? |-
  /spec/prefill: the rule is new or changed: self.nodes == 1 || !has(self.autoscaling) || !self.autoscaling.external
: *nodes
? |-
  /spec/visual: the rule is new or changed: self.nodes < 1 || self.dataParallel * self.tensorParallel % self.nodes == 0
: *nodes
? |-
  /spec/visual: the rule is new or changed: self.nodes == 1 || !has(self.autoscaling) || !self.autoscaling.external
: *nodes
