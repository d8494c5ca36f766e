# ZeRO-1 on 2 ranks; change that with --num_processes. The run's config sets the precision.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_config_file: ds_configs/zero1.json
num_machines: 1
num_processes: 2
