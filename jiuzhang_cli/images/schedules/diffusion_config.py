"""What the scheduler config of a diffusion model may say, from diffusers' scheduler classes."""

from math import inf

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.images.schedules.diffusion import Schedule
from jiuzhang_cli.images.schedules.diffusion_samplers import KARRAS, METHODS, SAMPLERS, follows_spacing
from jiuzhang_cli.images.schedules.scheduler_config import SchedulerClass, SchedulerConfig, SchedulerRules

OFF = (False,)
SIGMA_VARIANTS: dict[str, tuple[object, ...]] = {
    "final_sigmas_type": ("zero",),
    "sigma_min": (),
    "sigma_max": (),
    "use_karras_sigmas": (False, True),
    "use_exponential_sigmas": OFF,
    "use_beta_sigmas": OFF,
}
EULER_VARIANTS = SIGMA_VARIANTS | {"interpolation_type": ("linear",), "timestep_type": ("discrete",)}
SOLVER_VARIANTS = SIGMA_VARIANTS | {"solver_order": (2,), "use_flow_sigmas": OFF}
DPM_VARIANTS = SOLVER_VARIANTS | {
    "algorithm_type": ("dpmsolver++", "sde-dpmsolver++"),
    # The later values are left by other solvers, and diffusers reads them as the first.
    "solver_type": ("midpoint", "logrho", "bh1", "bh2"),
    "lambda_min_clipped": (-inf,),
    "variance_type": ("fixed_small", "fixed_small_log", "fixed_large", "fixed_large_log"),
    "use_lu_lambdas": OFF,
}
UNIPC_VARIANTS: dict[str, tuple[object, ...]] = SOLVER_VARIANTS | {
    "solver_type": ("bh2", "midpoint", "heun", "logrho"),
    "lower_order_final": (True,),
    "predict_x0": (True,),
    "disable_corrector": ([],),
    "solver_p": (),
    "shift_terminal": (),
    "use_dynamic_shifting": OFF,
}
WITH_FRESH_NOISE = {"dpmpp-2m": "dpmpp-2m-sde", "dpmpp-2s": "dpmpp-sde"}
DIFFUSION_RULES = SchedulerRules(
    classes={
        "DDIMScheduler": SchedulerClass("ddim"),
        "PNDMScheduler": SchedulerClass("ddim"),
        "EulerDiscreteScheduler": SchedulerClass("euler", EULER_VARIANTS),
        "EulerAncestralDiscreteScheduler": SchedulerClass("euler-a"),
        "DPMSolverMultistepScheduler": SchedulerClass("dpmpp-2m", DPM_VARIANTS),
        "DPMSolverSinglestepScheduler": SchedulerClass("dpmpp-2s", DPM_VARIANTS),
        "UniPCMultistepScheduler": SchedulerClass("unipc", UNIPC_VARIANTS),
        "LCMScheduler": SchedulerClass("lcm"),
    },
    honoured=(
        *("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "prediction_type", "timestep_spacing"),
        *("set_alpha_to_one", "original_inference_steps", "timestep_scaling"),
        "larger_if_v_prediction",  # ours, in the config that is inferred for a single file
    ),
    harmless=(
        # Most of diffusers' pipelines override these two. Where one does not, its family reads them.
        *("steps_offset", "clip_sample"),
        # These matter only with something that is overridden or refused.
        *("clip_sample_range", "dynamic_thresholding_ratio", "sample_max_value", "euler_at_final"),
        *("flow_shift", "time_shift_type"),
        # Only other schedulers read these, and a config keeps the keys of any that it was made from.
        *("skip_prk_steps", "noise_sampler_seed", "sigma_data", "sigma_schedule", "rho"),
        # Early versions of diffusers wrote this.
        "tensor_format",
    ),
    neutral={"trained_betas": None, "rescale_betas_zero_snr": False, "thresholding": False, "predict_epsilon": True},
)
# LCMScheduler has defaults of its own.
LCM_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


def choose_sampler(scheduler: SchedulerConfig, requested: str | None) -> str:
    if requested is None:
        return _configured_sampler(scheduler)
    if requested not in SAMPLERS:
        raise UsageError(
            f"There is no sampler {requested!r}. Choose from: {', '.join(METHODS)}. Any may end in {KARRAS}."
        )
    return requested


def read_schedule(
    scheduler: SchedulerConfig, sampler: str, steps: int, skipped: int, spacing: str | None = None
) -> Schedule:
    """Read the schedule of one run. A `spacing` replaces the config's."""
    config = scheduler.config.over(**LCM_BETAS) if sampler.startswith("lcm") else scheduler.config
    schedule = Schedule.read(config, steps, skipped)
    if spacing and not follows_spacing(sampler):
        raise UsageError(f"`spacing` cannot take effect: `sampler={sampler}` places its own steps.")
    return schedule.with_spacing(spacing) if spacing else schedule


def _configured_sampler(scheduler: SchedulerConfig) -> str:
    """Name the sampler that the config asks for. Pass over any key that it keeps from another class."""
    config = scheduler.config
    sampler = scheduler.default_sampler()
    variants = scheduler.rules.classes[scheduler.class_name].variants
    if "algorithm_type" in variants and config.get("algorithm_type", str, "") == "sde-dpmsolver++":
        sampler = WITH_FRESH_NOISE[sampler]
    if "use_karras_sigmas" in variants and config.get("use_karras_sigmas", bool, False):
        sampler += KARRAS
    return sampler
