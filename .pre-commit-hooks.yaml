- id: kpx-check
  name: kpx check
  description: Finds Kubernetes Services that would not reach their pods.
  language: python
  entry: kpx check
  # A Service and its workload are often in different files, so all are read whenever one changes.
  args: [--recursive, --filename=.]
  pass_filenames: false
  files: \.(ya?ml|json)$
