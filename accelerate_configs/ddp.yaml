# Data parallel on 2 ranks; change that with --num_processes. MULTI_GPU is also what starts several ranks on CPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
