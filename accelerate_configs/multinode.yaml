# ZeRO-3 on 2 nodes of 8 GPUs, with a copy of the weights spread over each node. Start it on every node, with
# --machine_rank and --main_process_ip, and with --num_machines and --num_processes for another size.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_config_file: ds_configs/zero3_multinode.json
  # The pdsh launcher would write your environment, secrets included, to .deepspeed_env.
  deepspeed_multinode_launcher: standard
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
