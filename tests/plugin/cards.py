from gpuslice.gpu.discovery import Gpu


def card(index, **facts):
    usual = {
        "uuid": f"GPU-{index}",
        "product_name": "Tesla T4",
        "architecture": "Turing",
        "compute_capability": "7.5.0",
        "driver_version": "580.65.6",
        "cuda_version": "13.0.0",
        "memory": 16 << 30,
    }
    return Gpu(index=index, **usual | facts)
