"""The training job, from the command line to the last step.

| Stage | Modules |
|---|---|
| Resolve the command into a config, without torch | `resolve`, with `continuation`, `changes`, `init_from`, `notices` |
| Set up: check the config, and open the data | `setup` |
| Join the ranks, and load or initialise the weights | `job`, `initial_weights` |
| Loop | `loop`, with `batches`, `step_report` and `validation` |
| Step | `trainer`, `guard` |
| Log | `metrics`, `hardware`, `metrics_log`, `wandb_log`, `display` |

`planning` resolves a command in the same way for `megatrain plan`. Checkpoints, stops and faults are in `recovery`.
"""
