from threadpoolctl import threadpool_info, threadpool_limits

from sketches.constraints.duals import limit_blas_threads


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_last_overlapping_solve_restores_thread_count():
    with threadpool_limits(2):
        expected_counts, first, second = get_blas_thread_counts(), limit_blas_threads(), limit_blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert 1 in get_blas_thread_counts()
        second.__exit__(None, None, None)
        assert get_blas_thread_counts() == expected_counts
