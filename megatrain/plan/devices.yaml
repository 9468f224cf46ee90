# Peak rates, without sparsity. GB is 10^9 bytes, and a link's rate is for one device in one direction.
# The GPUs are SXM modules. docs/planning.md describes the keys and lists the sources.
h100: &h100
  memory_gb: 80
  memory_gb_per_s: 3350
  fp32_tflops: 67
  bf16_tflops: 989
  fp8_tflops: 1979
  multiprocessors: 132
  link_gb_per_s: 450
  network_gb_per_s: 50
  watts: 700
h800:
  <<: *h100
  link_gb_per_s: 200
h200:
  <<: *h100
  memory_gb: 141
  memory_gb_per_s: 4800
b200:
  memory_gb: 180
  memory_gb_per_s: 8000
  fp32_tflops: 80
  bf16_tflops: 2250
  fp8_tflops: 4500
  multiprocessors: 148
  microscaling: true
  link_gb_per_s: 900
  network_gb_per_s: 50
  watts: 1000
a100:
  memory_gb: 80
  memory_gb_per_s: 2000
  fp32_tflops: 19.5
  bf16_tflops: 312
  multiprocessors: 108
  link_gb_per_s: 300
  network_gb_per_s: 25
  watts: 400
wse-3t:  # Cerebras gives no power, and only a sparse rate of arithmetic
  memory_gb: 44
  memory_gb_per_s: 43.2e6
  per_node: 1
  network_gb_per_s: 300
  hop_us: 2
