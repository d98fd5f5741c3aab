"""Differentiable simulation and hypothesis testing for continuously measured quantum systems."""

from qhtjax import operators, scenarios
from qhtjax.decision.chernoff import Chernoff, chernoff, log_moment
from qhtjax.decision.confusion import Confusion, confusion_matrix
from qhtjax.decision.entropy import RelativeEntropy, relative_entropy
from qhtjax.decision.errors import ErrorProbabilities, error_probabilities
from qhtjax.decision.estimates import Estimate
from qhtjax.decision.fisher import FisherInformation, fisher_information
from qhtjax.decision.inversion import ExactErrors, exact_error_probabilities
from qhtjax.decision.likelihood_ratio import log_likelihood_ratio, posterior
from qhtjax.decision.limit.bound import QuantumLimit, quantum_limit
from qhtjax.decision.measuring_time import measuring_time
from qhtjax.decision.readout.comparison import ReadoutErrors
from qhtjax.decision.readout.readout import Readout, learn_readout
from qhtjax.decision.rules import Decision, bayes_threshold, decide, neyman_pearson_threshold
from qhtjax.decision.sequential.errors import SequentialErrors, sequential_errors
from qhtjax.decision.sequential.records import (
    SequentialState,
    SequentialStream,
    sequential_stream,
    sequential_test,
)
from qhtjax.decision.sequential.rule import SequentialDecision
from qhtjax.design.descent import Optimum, optimise
from qhtjax.design.ensembles import Ensemble, find_ensembles
from qhtjax.design.measurement import design_measurement
from qhtjax.design.oscillators import OscillatorFit, ensemble_residual, fit_oscillators
from qhtjax.engine.hosts import across_hosts
from qhtjax.inference.diagnostics.diagnose import diagnose
from qhtjax.inference.diagnostics.result import Diagnosis
from qhtjax.inference.expectation import expectation
from qhtjax.inference.filtering import Filtered, filter, log_likelihood
from qhtjax.inference.fitting.fit import fit
from qhtjax.inference.fitting.result import Fit
from qhtjax.inference.retrofiltering import Retrofiltered, retrofilter
from qhtjax.inference.riccati import riccati, steady_covariance
from qhtjax.inference.simulation import Simulation, simulate
from qhtjax.inference.smoothing.dispatch import smooth
from qhtjax.inference.smoothing.past import PastProbabilities, past_probabilities, weak_values
from qhtjax.inference.smoothing.result import Smoothed
from qhtjax.inference.streaming import Stream, StreamState, stream
from qhtjax.inference.unobserved.circle import FokkerPlanck
from qhtjax.inference.unobserved.result import SmoothedQuantum, purity
from qhtjax.inference.unobserved.wavefunctions import FilteredWavefunctions, filter_wavefunctions
from qhtjax.learning.labelled import LabelledBatch, LabelledRecords, labelled_records
from qhtjax.learning.saving import load, save
from qhtjax.models.adaptive.controllers import Controller, FiniteStateController
from qhtjax.models.adaptive.detector import Adaptive
from qhtjax.models.classical.axis import Axis
from qhtjax.models.classical.diffusion import DiffusionModel
from qhtjax.models.classical.markov import MarkovModel
from qhtjax.models.custom import AbstractFilter
from qhtjax.models.detected.model import DetectedModel
from qhtjax.models.detectors import Counter, Heterodyne, Homodyne
from qhtjax.models.discrete.model import DiscreteModel
from qhtjax.models.gaussian.effects import GaussianEffect
from qhtjax.models.gaussian.kalman_bucy import GaussianState
from qhtjax.models.gaussian.model import GaussianModel
from qhtjax.models.hybrid.model import HybridModel
from qhtjax.models.interface import AbstractModel
from qhtjax.models.mixture.model import MixtureModel
from qhtjax.models.modulated import Modulated
from qhtjax.models.quantum.model import QuantumModel
from qhtjax.records.calibration import Calibration, rebin
from qhtjax.records.files import read_record
from qhtjax.records.files.native import write_record
from qhtjax.records.files.reading import read_array, read_pieces
from qhtjax.records.peers import from_dynamiqs, from_qutip
from qhtjax.records.record import Record
from qhtjax.records.tags import TimeTags
from qhtjax.resuming import resumable_errors
from qhtjax.solvers.exact import ExactMap
from qhtjax.solvers.splitting import Splitting
from qhtjax.status import Status
from qhtjax.tensors import from_torch, to_torch, torch_function

__all__ = [
    "AbstractFilter",
    "AbstractModel",
    "Adaptive",
    "Axis",
    "Calibration",
    "Chernoff",
    "Confusion",
    "Controller",
    "Counter",
    "Decision",
    "DetectedModel",
    "Diagnosis",
    "DiffusionModel",
    "DiscreteModel",
    "Ensemble",
    "ErrorProbabilities",
    "Estimate",
    "ExactErrors",
    "ExactMap",
    "Filtered",
    "FilteredWavefunctions",
    "FiniteStateController",
    "FisherInformation",
    "Fit",
    "FokkerPlanck",
    "GaussianEffect",
    "GaussianModel",
    "GaussianState",
    "Heterodyne",
    "Homodyne",
    "HybridModel",
    "LabelledBatch",
    "LabelledRecords",
    "MarkovModel",
    "MixtureModel",
    "Modulated",
    "Optimum",
    "OscillatorFit",
    "PastProbabilities",
    "QuantumLimit",
    "QuantumModel",
    "Readout",
    "ReadoutErrors",
    "Record",
    "RelativeEntropy",
    "Retrofiltered",
    "SequentialDecision",
    "SequentialErrors",
    "SequentialState",
    "SequentialStream",
    "Simulation",
    "Smoothed",
    "SmoothedQuantum",
    "Splitting",
    "Status",
    "Stream",
    "StreamState",
    "TimeTags",
    "across_hosts",
    "bayes_threshold",
    "chernoff",
    "confusion_matrix",
    "decide",
    "design_measurement",
    "diagnose",
    "ensemble_residual",
    "error_probabilities",
    "exact_error_probabilities",
    "expectation",
    "filter",
    "filter_wavefunctions",
    "find_ensembles",
    "fisher_information",
    "fit",
    "fit_oscillators",
    "from_dynamiqs",
    "from_qutip",
    "from_torch",
    "labelled_records",
    "learn_readout",
    "load",
    "log_likelihood",
    "log_likelihood_ratio",
    "log_moment",
    "measuring_time",
    "neyman_pearson_threshold",
    "operators",
    "optimise",
    "past_probabilities",
    "posterior",
    "purity",
    "quantum_limit",
    "read_array",
    "read_pieces",
    "read_record",
    "rebin",
    "relative_entropy",
    "resumable_errors",
    "retrofilter",
    "riccati",
    "save",
    "scenarios",
    "sequential_errors",
    "sequential_stream",
    "sequential_test",
    "simulate",
    "smooth",
    "steady_covariance",
    "stream",
    "to_torch",
    "torch_function",
    "weak_values",
    "write_record",
]
