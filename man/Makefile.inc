api_pages = \
	man/kv-adapters.3 \
	man/kv-adopt.3 \
	man/kv-attach.3 \
	man/kv-attention.3 \
	man/kv-client.3 \
	man/kv-descriptors.3 \
	man/kv-groups.3 \
	man/kv-layers.3 \
	man/kv-layouts.3 \
	man/kv-lora.3 \
	man/kv-pool.3 \
	man/kv-prefix.3 \
	man/kv-report.3 \
	man/kv-sequences.3 \
	man/kv-server.3 \
	man/kv-step.3 \
	man/kv-transceiver.3 \
	man/kv-transport.3 \
	man/libkv.3

dist_man_MANS = \
	$(api_pages) \
	man/kv-bench.1 \
	man/kv-ctl.1 \
	man/kv-inspect.1 \
	man/kv-recv.1 \
	man/kv-send.1 \
	man/kv-serve.1 \
	man/lora-load.1 \
	man/kv-adapter.5 \
	man/kv-archive.5 \
	man/kv-descriptor.5 \
	man/kv-exchange.5 \
	man/kv-architecture.7 \
	man/kv-eviction.7 \
	man/kv-gpu.7 \
	man/kv-group.7 \
	man/kv-host-tier.7 \
	man/kv-layout.7 \
	man/kv-performance.7 \
	man/kv-reuse.7 \
	man/kv-security.7 \
	man/kv-tools.7 \
	man/kv-transformers.7 \
	man/kv-vllm.7 \
	man/kvtools.7

man_links_dir = $(DESTDIR)$(mandir)/man3

# Prints "PAGE FUNCTION" for each function in a NAME section.
list_man_links = (cd $(srcdir) && $(AWK) '$$1 == ".Sh" { section = $$2 } \
	section == "NAME" && $$1 == ".Nm" && $$2 ~ /^kv_/ { print FILENAME, $$2 }' $(api_pages))

.PHONY: install-man-links uninstall-man-links
install-data-hook: install-man-links
install-man-links:
	$(AM_V_at)$(MKDIR_P) "$(man_links_dir)"
	$(AM_V_at)$(list_man_links) | while read -r page name; do \
		ln -sf "$${page##*/}" "$(man_links_dir)/$$name.3" || exit; \
	done

uninstall-hook: uninstall-man-links
uninstall-man-links:
	$(AM_V_at)$(list_man_links) | while read -r page name; do rm -f "$(man_links_dir)/$$name.3" || exit; done
