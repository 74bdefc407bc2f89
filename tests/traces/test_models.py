"""The embeddings, the hidden Markov model and the recurrent network, on synthetic sequences."""

from itertools import product

import numpy as np
import pytest
import torch
from sklearn.preprocessing import normalize

from gaitdef.traces.embedding import _gather_preceding, train_paragraph_vectors, train_skip_gram
from gaitdef.traces.link import run_forward_backward, run_viterbi
from gaitdef.traces.match import mark_window_starts
from gaitdef.traces.recurrent import TripClassifier


def test_context_is_the_preceding_tokens_of_the_same_sample():
    context = _gather_preceding(np.arange(10, 19), np.isin(np.arange(9), [0, 7]))
    assert [row[row >= 0].tolist() for row in context[[0, 2, 6, 7, 8]]] == [
        [],
        [11, 10],
        [15, 14, 13, 12, 11],
        [],
        [17],
    ]


def test_samples_are_the_longest_runs_within_the_window():
    is_start = np.array([True, False, False, False, False, True])
    assert mark_window_starts(is_start, np.array([0, 3, 4, 5, 8, 1]), 4).nonzero()[0].tolist() == [0, 3, 5]


def test_skip_gram_vectors_cluster_by_cooccurrence():
    rng = np.random.default_rng(0)
    sequences = [rng.integers(10, size=20) + 10 * (index % 2) for index in range(40)] + [np.array([20])]
    vectors = train_skip_gram(sequences, 21, 16, seed=0)
    cosines = normalize(vectors[:10]) @ normalize(vectors[:20]).T
    assert cosines[:, :10].min() > cosines[:, 10:].max()
    assert not vectors[20].any()


def test_paragraph_vectors_are_nearest_for_documents_with_one_vocabulary():
    documents = np.repeat(np.arange(8), 50)
    tokens = np.random.default_rng(0).integers(5, size=400) + 5 * (documents % 4)
    vectors = normalize(train_paragraph_vectors(documents, tokens, np.arange(400) % 10 == 0, 8, 16, 20, seed=0))
    assert (vectors[:4] @ vectors[4:].T).argmax(1).tolist() == [0, 1, 2, 3]


def test_hmm_kernels_match_enumeration_of_all_paths():
    rng, trips = np.random.default_rng(0), [[0, 3, 1, 1], [2], [3, 0]]
    transitions, emissions = rng.dirichlet(np.ones(3), 4), rng.dirichlet(np.ones(4), 3).T.copy()
    expected_transitions, expected_emissions, expected_best = np.zeros((4, 3)), np.zeros((4, 3)), []
    for trip in trips:
        paths = np.array(list(product(range(3), repeat=len(trip))))
        previous = np.insert(paths[:, :-1], 0, 3, axis=1)
        likelihoods = (transitions[previous, paths] * emissions[trip, paths]).prod(1, keepdims=True)
        np.add.at(expected_transitions, (previous, paths), likelihoods / likelihoods.sum())
        np.add.at(expected_emissions, (trip, paths), likelihoods / likelihoods.sum())
        expected_best.append(np.log(likelihoods.max()))
    symbols, is_start = np.concatenate(trips), np.isin(np.arange(7), [0, 4, 5])
    transition_counts, emission_counts = run_forward_backward(symbols, is_start, transitions, emissions)
    assert transition_counts == pytest.approx(expected_transitions)
    assert emission_counts == pytest.approx(expected_emissions)
    assert run_viterbi(symbols, is_start, np.log(transitions), np.log(emissions)).max(1) == pytest.approx(expected_best)


def test_padding_does_not_change_a_trips_logits():
    torch.manual_seed(0)
    network, short_path = TripClassifier(torch.randn(9, 250), "bilstm", 3).eval(), torch.tensor([1, 2])
    assert torch.allclose(network([short_path])[0], network([short_path, torch.arange(9)])[0], atol=1e-5)
