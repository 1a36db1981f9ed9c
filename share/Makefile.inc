dist_pkgdata_DATA = share/descriptor.schema.json

systemddir = $(prefix)/lib/systemd/system
nodist_systemd_DATA = share/kv-serve@.service
CLEANFILES += $(nodist_systemd_DATA)
EXTRA_DIST += share/kv-serve@.service.in

share/kv-serve@.service: share/kv-serve@.service.in Makefile
	$(AM_V_GEN)$(MKDIR_P) share && sed 's|[@]bindir[@]|$(bindir)|' $(srcdir)/share/kv-serve@.service.in >$@

examplesdir = $(pkgdatadir)/examples
dist_examples_DATA = share/examples/engine.c share/examples/move.c
dist_examples_SCRIPTS = \
	share/examples/demo.sh \
	share/examples/demo_llm.py \
	share/examples/drain.sh \
	share/examples/reshard.sh \
	share/examples/vllm_proxy.py \
	share/examples/warm-adapters.sh

benchdir = $(pkgdatadir)/bench
dist_bench_SCRIPTS = \
	share/bench/attention_vs_pytorch.py \
	share/bench/holding.py \
	share/bench/python_overhead.py \
	share/bench/scale.py

dist_pkgdata_SCRIPTS = share/completions/complete
bashcompletiondir = $(datadir)/bash-completion/completions
dist_bashcompletion_DATA = share/completions/kv-tools.bash
zshcompletiondir = $(datadir)/zsh/site-functions
dist_zshcompletion_DATA = share/completions/_kv-tools

# bash looks for a file of the command's name.
completion_links = $(patsubst bin/%,"$(DESTDIR)$(bashcompletiondir)/%",$(bin_PROGRAMS))

install-data-local:
	$(AM_V_at)$(MKDIR_P) "$(DESTDIR)$(bashcompletiondir)"
	$(AM_V_at)for link in $(completion_links); do ln -sf kv-tools.bash "$$link" || exit; done

uninstall-local:
	rm -f $(completion_links)

EXTRA_DIST += share/bench/peers share/bench/peers.svg share/debian share/python
