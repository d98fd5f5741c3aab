"""Which cells of the table run by default, and which are known to fail."""

# Every kind at least once, and every operation both plain and traced. A new kind belongs here too.
# An entry is `operation` for a plain call, or `operation:transformations`.
IN_CI = {
    "qubit": "filter gaps splitting errors trajectories:jit simulate:jit-grad splitting:jit-grad",
    "pure_qubit": "log_likelihood:jit",
    "counted_qubit": "retrofilter weak_values:jit simulate_tags tags:jit-vmap-grad",
    "heterodyne_4": "simulate",
    "three_currents_3": "log_likelihood",
    "two_counters_5": "expectation",
    "current_and_counter_3": "retrofilter",
    "pulsed_transmon_5": "stream",
    "stepwise_pulse_6": "log_likelihood",
    "dense_9": "log_likelihood",
    "cavity_20": "simulate filter:jit-grad",
    "counted_cavity_18": "log_likelihood tags",
    "cavity_times_qutrit": "log_likelihood",
    "qutrit_times_cavity": "trajectories",
    "bit_flip_code": "log_likelihood:jit",
    "scattered_18": "log_likelihood",
    "kets_12": "trajectories",
    "kets_66": "stream gaps stock",
    "counted_kets_66": "log_likelihood",
    "switched_counter": "retrofilter",
    "steered_homodyne": "filter simulate stock",
    "steered_counter": "retrofilter simulate",
    "steered_cavity_18": "filter",
    "steered_counted_cavity_18": "log_likelihood",
    "telegraph": "simulate stock:jit-vmap-grad",
    "custom_telegraph": "filter gaps smooth stream:jit tilted errors:jit-grad",
    "counted_chain_3": "tags gaps:jit-grad smooth:jit-vmap",
    "chain_20": "errors",
    "decay_ladder": "log_likelihood:vmap",
    "diffusion": "smooth stock stratonovich errors:jit-grad",
    "gaussian": "filter gaps retrofilter simulate stream:jit-grad stratonovich:jit-vmap-grad"
    " errors:jit-grad",
    "pulsed_gaussian": "smooth",
    "hybrid": "smooth stratonovich errors:jit-grad",
    "counted_hybrid": "simulate",
    "discrete": "gaps errors weak_values retrofilter:grad expectation:jit-vmap-grad",
    "mixture": "errors:jit-grad",
    "counted_mixture": "stream",
    "detected_gaussian": "gaps",
    "detected_chain": "stream",
    "detected_qubit": "log_likelihood:jit-grad",
    "rabi_10_megahertz": "log_likelihood log_likelihood:jit log_likelihood:grad",
    "transmon_pi_pulse": "log_likelihood:grad",
    "telegraph_10_sigma": "log_likelihood log_likelihood:jit",
    "kerr_cavity_40": "log_likelihood:jit",
    "forty_counts_a_bin": "trajectories:jit",
    "reversal": "log_likelihood",
}

_TRACED = "jit", "vmap", "grad", "jit-vmap", "jit-vmap-grad"
_ALL = "plain", *_TRACED

# Strict expected failures: kind, operations, modes, and why. Delete a row once it works.
NOT_YET = [
    # A plain call is accepted, and a traced one refused.
    ("rabi_10_megahertz", "log_likelihood", ("jit", "vmap"), "traced calls take no sub-steps"),
    ("transmon_pi_pulse", "log_likelihood", ("jit", "vmap"), "traced calls take no sub-steps"),
    ("telegraph_10_sigma", "log_likelihood", ("jit", "vmap"), "the traced lattice is fixed"),
    ("forty_counts_a_bin", "trajectories", _TRACED, "traced calls allow 32 counts"),
    # A feature stops at some size.
    ("counted_cavity_18", "tags simulate_tags", _ALL, "time tags stop at 16 levels"),
    # A wrong answer.
    ("reversal", "log_likelihood", _ALL, "a level underflows within a block of bins"),
]
