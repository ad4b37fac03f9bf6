PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Users need only torch>=2.4. The pin keeps development on one known build.
INSTALL = $(BIN)/python -m pip install --quiet torch==2.14.1
VENDOR_TOOLS = numpy threadpoolctl wrapt cloudpickle pytest pytest-timeout hypothesis psutil
# Releases that many people still have installed.
OLDER = torch==2.6.0 torchvision==0.21.* numpy==1.26.* pillow==10.4.* pandas==2.2.* pyarrow==20.* \
	transformers==4.51.* accelerate==1.6.* datasets==3.5.* lightning==2.5.* timm==1.0.15 trl==0.17.*
OLDER_TOOLS = cloudpickle hypothesis ipykernel opencv-python-headless psutil pytest pytest-timeout \
	pytest-xdist tensorboard torchdata webdataset
KERNELS = $(wildcard shim/native/*.[ch])
# These import large libraries, which slow down every fork. So they have a process of their own.
HEAVY = tests/calls tests/fastpaths tests/test_benchmarks.py \
	$(filter-out tests/integrations/test_torchdata%,$(wildcard tests/integrations/test_*.py))
PYTEST = $(BIN)/python -m pytest -q -n 2 --dist worksteal -m 'not release'
NONE_SELECTED = [ $$? = 5 -a -n "$(ARGS)" ]
CORE_TESTS = $(addprefix --ignore tests/test_,benchmarks.py docs.py packaging.py)
QUICK = batches options patches sampling scopes test_stored.py fastpaths/test_rules.py \
	engines/test_scheduler.py loader/test_drop_in.py loader/test_loader.py memory/test_pool_machine.py
# The SDKs have no business on the network. Where a private one cannot be made, run them as they are.
OFFLINE = PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 \
	$(shell unshare -rn true 2>/dev/null && echo unshare -rn $(PYTHON) tests/vendors/offline.py)

.PHONY: demo quick test test-asan test-ecosystem test-older test-py314 test-release test-vendors lint bench bench-corpus clean

demo: $(VENV)/.core
	$(BIN)/python -m shim demo

quick: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(addprefix tests/,$(QUICK)) $(ARGS)

test: lint
	$(PYTEST) $(addprefix --ignore ,$(HEAVY)) $(ARGS) || $(NONE_SELECTED)
	$(PYTEST) $(HEAVY) $(ARGS) || $(NONE_SELECTED)

# The slow runs that `make test` leaves out: packaging, the benchmarks, the examples and the check.
test-release: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m release $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The kernels' tests, on a copy that is built with AddressSanitizer.
test-asan: $(VENV)/.dev
	rm -rf build/asan
	CFLAGS=-fsanitize=address,undefined $(BIN)/python setup.py -q build -f -t build/asan/temp --build-lib build/asan
	cp -r tests build/asan
	cd build/asan && LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=halt_on_error=1 \
		$(abspath $(BIN))/python -m pytest -qs tests/fastpaths/images/test_kernels.py tests/caching/test_values.py \
		$(addprefix tests/calls/test_,kernels.py pillow.py torch.py torchvision.py)

# The core tests on conda-forge's Python 3.14, whose workers are not forked. It needs micromamba.
test-py314: .venv-314/.done
	.venv-314/bin/python -m pytest -q -n 2 --dist loadfile $(CORE_TESTS) $(ARGS)

# The tests on older releases of torch and of the libraries that we work with.
test-older: .venv-older/.done
	.venv-older/bin/python -m pytest -q -n 2 --dist loadfile $(CORE_TESTS) $(ARGS)

# Other libraries' own jobs, stock and in a scope. It prints the table in docs/frameworks.md.
test-ecosystem: $(VENV)/.dev
	$(INSTALL) monai pytorch-ignite sentence-transformers torch_geometric
	$(BIN)/python -m tests.ecosystem $(ARGS)

# Two of its datasets also need FFmpeg, and its tokenizers come from the Hugging Face Hub.
bench-corpus: $(VENV)/.dev
	$(INSTALL) av decord einops h5py librosa soundfile torchaudio zarr
	$(BIN)/python -m benchmarks.corpus $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

# Each SDK pins its own torch, and needs Python 3.11. Cerebras's is our floor, 2.4, so the core tests
# run there too. Together they take 13 GB.
test-vendors: .venv-csx/.done .venv-xla/.done
	$(OFFLINE) .venv-xla/bin/python -m pytest -q tests/vendors/test_xla.py
	$(OFFLINE) .venv-csx/bin/python -m pytest -q $(CORE_TESTS) $(ARGS)

clean:
	rm -rf $(VENV) .venv-314 .venv-older .venv-csx .venv-xla build dist *.egg-info shim/native/*.so

$(VENV)/.core: setup.cfg setup.py $(KERNELS)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(INSTALL) torchvision==0.29.1 --editable '.[test,bench,images,summaries]'
	touch $@

.venv-314/.done:
	micromamba create --quiet --yes --prefix ./.venv-314 --channel conda-forge python=3.14 pip
	.venv-314/bin/python -m pip install --quiet torch==2.14.1 pytest-xdist $(VENDOR_TOOLS)
	touch $@

.venv-older/.done: setup.cfg setup.py $(KERNELS)
	$(PYTHON) -m venv .venv-older
	.venv-older/bin/python -m pip install --quiet $(OLDER) $(OLDER_TOOLS) --editable .
	touch $@

.venv-csx/.done:
	$(PYTHON) -m venv .venv-csx
	.venv-csx/bin/python -m pip install --quiet cerebras-pytorch==2.10.0 $(VENDOR_TOOLS)
	touch $@

.venv-xla/.done:
	$(PYTHON) -m venv .venv-xla
	.venv-xla/bin/python -m pip install --quiet torch==2.9.0 torch_xla==2.9.0 $(VENDOR_TOOLS)
	touch $@
