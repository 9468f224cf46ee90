"""Everything that keeps a training run safe from crashes, preemption, hangs, faulty hardware and a second job.

| Module | Job |
|---|---|
| `checkpoint_manager`, `progress` | Resumes from a checkpoint, saves new ones, and rolls back |
| `run_folder`, `ownership` | What a run folder holds already, and which configs may train in it |
| `run_lock`, `disk_space` | One job writes a folder at a time, and only if its checkpoints will fit |
| `journal` | The record of all that happened to the run |
| `stops` | Signals, the stop file and the time limit |
| `watchdog`, `refusal` | Ends all ranks when one fails or hangs, and shows the cause once |
| `rank_checks` | Finds silent corruption and slow ranks |
| `past_reading` | Where a checkpoint had got to in the data |

The package does not import `train`. `trainable.Trainable` states what it needs of a trainer.
"""
