lib_LTLIBRARIES = libkv.la
libkv_la_SOURCES =
libkv_la_LIBADD = libkv-internal.la
libkv_la_LDFLAGS = -version-info 0:0:0 -Wl,--version-script=$(srcdir)/lib/libkv.sym
EXTRA_libkv_la_DEPENDENCIES = lib/libkv.sym

pkgconfigdir = $(libdir)/pkgconfig
pkgconfig_DATA = lib/libkv.pc

kvincludedir = $(includedir)/kv
kvinclude_HEADERS = \
	lib/include/kv/adopt.h \
	lib/include/kv/attach.h \
	lib/include/kv/client.h \
	lib/include/kv/descriptor.h \
	lib/include/kv/file.h \
	lib/include/kv/group.h \
	lib/include/kv/kv.h \
	lib/include/kv/layers.h \
	lib/include/kv/layout.h \
	lib/include/kv/plan.h \
	lib/include/kv/pool.h \
	lib/include/kv/prefix.h \
	lib/include/kv/report.h \
	lib/include/kv/sequence.h \
	lib/include/kv/server.h \
	lib/include/kv/status.h \
	lib/include/kv/step.h \
	lib/include/kv/transceiver.h \
	lib/include/kv/transport.h

# The tests link this, to reach what the version script hides.
noinst_LTLIBRARIES += libkv-internal.la
libkv_internal_la_CPPFLAGS = $(INTERNAL_CPPFLAGS)
libkv_internal_la_CFLAGS = $(AM_CFLAGS) -fno-semantic-interposition
libkv_internal_la_LIBADD = $(JANSSON_LIBS) $(OPENSSL_LIBS) -ldl -lm
nodist_libkv_internal_la_SOURCES = lib/layout/embedded.c
libkv_internal_la_SOURCES = \
	kernels/cpu/checksums.h \
	kernels/cpu/kernels.h \
	kernels/cpu/portable.c \
	kernels/cpu/select.c \
	kernels/deal.h \
	kernels/formats.h \
	kernels/scalar.h \
	lib/base/chooser.h \
	lib/base/deadline.c \
	lib/base/deadline.h \
	lib/base/error.c \
	lib/base/error.h \
	lib/base/files.c \
	lib/base/files.h \
	lib/base/heap.c \
	lib/base/heap.h \
	lib/base/json_fields.c \
	lib/base/json_fields.h \
	lib/base/json_reader.c \
	lib/base/json_reader.h \
	lib/base/library.h \
	lib/base/list.h \
	lib/base/log.c \
	lib/base/log.h \
	lib/base/machine.c \
	lib/base/machine.h \
	lib/base/nonce.c \
	lib/base/nonce.h \
	lib/base/numbers.h \
	lib/base/options.c \
	lib/base/options.h \
	lib/base/printable.h \
	lib/base/shared.c \
	lib/base/shared.h \
	lib/base/text.c \
	lib/base/text.h \
	lib/base/workers.c \
	lib/base/workers.h \
	lib/device/batch.c \
	lib/device/batch.h \
	lib/device/cuda/open.h \
	lib/device/device.c \
	lib/device/device.h \
	lib/device/digest.c \
	lib/device/digest.h \
	lib/device/fill.c \
	lib/device/fill.h \
	lib/device/host.c \
	lib/device/host_boxes.c \
	lib/device/host_boxes.h \
	lib/device/host_place.c \
	lib/device/nest.c \
	lib/device/nest.h \
	lib/device/rows.c \
	lib/device/rows.h \
	lib/device/staging.c \
	lib/device/staging.h \
	lib/layout/capacity.c \
	lib/layout/capacity.h \
	lib/layout/comm.c \
	lib/layout/comm.h \
	lib/layout/compare.c \
	lib/layout/config.c \
	lib/layout/config.h \
	lib/layout/config_kinds.c \
	lib/layout/config_states.c \
	lib/layout/descriptor.c \
	lib/layout/descriptor.h \
	lib/layout/descriptor_fields.c \
	lib/layout/dtype.c \
	lib/layout/dtype.h \
	lib/layout/embedded.h \
	lib/layout/extent.c \
	lib/layout/extent.h \
	lib/layout/ids.c \
	lib/layout/ids.h \
	lib/layout/layers.c \
	lib/layout/layout.c \
	lib/layout/layout.h \
	lib/layout/layout_json.c \
	lib/layout/layout_json.h \
	lib/layout/layout_options.c \
	lib/layout/mixers.c \
	lib/layout/mixers.h \
	lib/layout/model.c \
	lib/layout/model.h \
	lib/layout/shape.c \
	lib/layout/shape.h \
	lib/layout/share.c \
	lib/layout/share.h \
	lib/layout/sizes.c \
	lib/plan/box.h \
	lib/plan/overlap.c \
	lib/plan/overlap.h \
	lib/plan/part.c \
	lib/plan/part.h \
	lib/plan/planner.c \
	lib/plan/planner.h \
	lib/plan/report.c \
	lib/plan/route.c \
	lib/plan/route.h \
	lib/plan/segment.c \
	lib/plan/segment.h \
	lib/plan/slices.c \
	lib/plan/slices.h \
	lib/plan/view.h \
	lib/pool/adopt.c \
	lib/pool/adopt_arrays.c \
	lib/pool/adopted.h \
	lib/pool/arena.c \
	lib/pool/arena.h \
	lib/pool/arrays.c \
	lib/pool/arrays.h \
	lib/pool/binding.c \
	lib/pool/changes.c \
	lib/pool/claiming.c \
	lib/pool/engine.c \
	lib/pool/extend.c \
	lib/pool/furnish.c \
	lib/pool/furnish.h \
	lib/pool/host_tier.c \
	lib/pool/host_tier.h \
	lib/pool/indexing.c \
	lib/pool/landlord.h \
	lib/pool/layers.c \
	lib/pool/lending.c \
	lib/pool/listing.c \
	lib/pool/move_copy.c \
	lib/pool/mover.c \
	lib/pool/opening.c \
	lib/pool/pages.c \
	lib/pool/pages.h \
	lib/pool/pause.c \
	lib/pool/pool.c \
	lib/pool/pool.h \
	lib/pool/progress.c \
	lib/pool/progress.h \
	lib/pool/proposal.c \
	lib/pool/reuse.h \
	lib/pool/rewrite.c \
	lib/pool/rewrite.h \
	lib/pool/sequence.c \
	lib/pool/sequence.h \
	lib/pool/sharing.c \
	lib/pool/sharing.h \
	lib/pool/snapshot.c \
	lib/pool/tables.c \
	lib/pool/tenant.c \
	lib/pool/tenant.h \
	lib/pool/timeline.c \
	lib/pool/timeline.h \
	lib/pool/tree.c \
	lib/pool/tree.h \
	lib/pool/values.c \
	lib/service/client.c \
	lib/service/client.h \
	lib/service/client_diff.c \
	lib/service/client_export.c \
	lib/service/client_import.c \
	lib/service/client_lora.c \
	lib/service/client_lora_export.c \
	lib/service/client_lora_load.c \
	lib/service/client_offer.c \
	lib/service/client_open.c \
	lib/service/client_receive.c \
	lib/service/client_save.c \
	lib/service/addresses.c \
	lib/service/claim_together.c \
	lib/service/collectives.c \
	lib/service/collectives.h \
	lib/service/connection.c \
	lib/service/drawing.c \
	lib/service/drawing.h \
	lib/service/gathering.c \
	lib/service/gathering.h \
	lib/service/join.c \
	lib/service/keeper.c \
	lib/service/pools.c \
	lib/service/server.c \
	lib/service/server.h \
	lib/service/slabs.c \
	lib/service/slabs.h \
	lib/service/stocking.c \
	lib/service/stocking.h \
	lib/transceiver/crews.c \
	lib/transceiver/events.c \
	lib/transceiver/jobs.c \
	lib/transceiver/transceiver.c \
	lib/transceiver/transceiver.h \
	lib/transceiver/watcher.c \
	lib/step/buffers.c \
	lib/step/buffers.h \
	lib/step/commit.c \
	lib/step/create.c \
	lib/step/decoder.c \
	lib/step/inputs.c \
	lib/step/pass.c \
	lib/step/plan.c \
	lib/step/reserve.c \
	lib/step/rows.c \
	lib/step/scratch.c \
	lib/step/settle.c \
	lib/step/sights.c \
	lib/step/step.h \
	lib/step/tables.c \
	lib/step/upload.c \
	lib/transfer/admin.c \
	lib/transfer/arrival.c \
	lib/transfer/arrival.h \
	lib/transfer/claim.c \
	lib/transfer/claim.h \
	lib/transfer/convoy.c \
	lib/transfer/convoy.h \
	lib/transfer/convoy_member.c \
	lib/transfer/copies.c \
	lib/transfer/copies.h \
	lib/transfer/data.c \
	lib/transfer/errands.c \
	lib/transfer/fetch.c \
	lib/transfer/fetch.h \
	lib/transfer/follow.c \
	lib/transfer/intake.c \
	lib/transfer/lifelines.c \
	lib/transfer/lifelines.h \
	lib/transfer/locate.c \
	lib/transfer/locate.h \
	lib/transfer/member.c \
	lib/transfer/member_pull.c \
	lib/transfer/node.c \
	lib/transfer/node.h \
	lib/transfer/offer.h \
	lib/transfer/offer_claims.c \
	lib/transfer/offers.c \
	lib/transfer/offers.h \
	lib/transfer/receiver.c \
	lib/transfer/revisions.c \
	lib/transfer/round.c \
	lib/transfer/round.h \
	lib/transfer/sealing.c \
	lib/transfer/sender.c \
	lib/transfer/settle.c \
	lib/transfer/slab_data.c \
	lib/transfer/tally.c \
	lib/transfer/tally.h \
	lib/transfer/task_admin.c \
	lib/transfer/task_data.c \
	lib/transfer/task_load.c \
	lib/transfer/task_member.c \
	lib/transfer/task_sum.c \
	lib/transfer/tasks.h \
	lib/transfer/tenancy.c \
	lib/transfer/watch.c \
	lib/transfer/watch.h \
	lib/transfer/ticket.c \
	lib/transfer/ticket.h \
	lib/transport/adapters.c \
	lib/transport/adapters.h \
	lib/transport/channel_lane.c \
	lib/transport/chunk.c \
	lib/transport/chunk.h \
	lib/transport/custom_lane.c \
	lib/transport/depot.c \
	lib/transport/depot.h \
	lib/transport/floor_plan.c \
	lib/transport/floor_plan.h \
	lib/transport/lane.c \
	lib/transport/lane.h \
	lib/transport/mapped.c \
	lib/transport/mapped.h \
	lib/transport/nccl.h \
	lib/transport/peers.c \
	lib/transport/peers.h \
	lib/transport/ring_lane.c \
	lib/transport/roster.c \
	lib/transport/roster.h \
	lib/transport/socket_lane.c \
	lib/transport/stream.c \
	lib/transport/stream.h \
	lib/transport/transport.c \
	lib/transport/transport.h \
	lib/transport/trouble.c \
	lib/transport/trouble.h \
	lib/transport/ucx.h \
	lib/wire/channel.c \
	lib/wire/channel.h \
	lib/wire/fields.c \
	lib/wire/key.c \
	lib/wire/key.h \
	lib/wire/message.c \
	lib/wire/message.h \
	lib/wire/names.c \
	lib/wire/names.h \
	lib/wire/protocol.h \
	lib/wire/socket.c \
	lib/wire/socket.h \
	lib/wire/tls.c \
	lib/wire/tls.h

if HAVE_UCX
libkv_internal_la_SOURCES += \
	lib/transport/ucx_api.c \
	lib/transport/ucx_api.h \
	lib/transport/ucx_context.c \
	lib/transport/ucx_lane.c
else
libkv_internal_la_SOURCES += lib/transport/ucx_absent.c
endif

if HAVE_CUDA
nodist_libkv_internal_la_SOURCES += $(cuda_images)
libkv_internal_la_SOURCES += \
	lib/device/cuda/adapt.c \
	lib/device/cuda/allocations.c \
	lib/device/cuda/api.c \
	lib/device/cuda/api.h \
	lib/device/cuda/attend.c \
	lib/device/cuda/context.c \
	lib/device/cuda/fence.c \
	lib/device/cuda/gpu.h \
	lib/device/cuda/jobs.c \
	lib/device/cuda/launch.c \
	lib/device/cuda/memory.c \
	lib/device/cuda/open.c \
	lib/device/cuda/place.c \
	lib/device/cuda/queue.h \
	lib/device/cuda/queues.c \
	lib/device/cuda/tiling.c \
	lib/device/cuda/tiling.h
else
libkv_internal_la_SOURCES += lib/device/cuda/absent.c
endif

if HAVE_NCCL
libkv_internal_la_SOURCES += lib/transport/nccl.c
else
libkv_internal_la_SOURCES += lib/transport/nccl_absent.c
endif

cuda_kernel_files = \
	kernels/cuda/convert.cuh \
	kernels/cuda/copy.cuh \
	kernels/cuda/hash.cuh \
	kernels/cuda/jobs.h \
	kernels/cuda/kernels.cu \
	kernels/cuda/operands.cuh \
	kernels/cuda/packs.cuh \
	kernels/cuda/place.cuh \
	kernels/cuda/ptx.cuh \
	kernels/cuda/tiles.cuh

cuda_attention_files = \
	kernels/cuda/attention.cu \
	kernels/cuda/attention/attend.cuh \
	kernels/cuda/attention/fetch.cuh \
	kernels/cuda/attention/products.cuh \
	kernels/cuda/attention/results.cuh \
	kernels/cuda/attention/rows.cuh \
	kernels/cuda/attention/shares.cuh \
	kernels/cuda/attention/softmax.cuh \
	kernels/cuda/attention/tiling.h \
	kernels/cuda/attention/values.cuh \
	kernels/cuda/attention/widen.cuh

cuda_lora_files = \
	kernels/cuda/lora.cu \
	kernels/cuda/lora/crew.cuh \
	kernels/cuda/lora/expand.cuh \
	kernels/cuda/lora/fragments.cuh \
	kernels/cuda/lora/launch.h \
	kernels/cuda/lora/plain.cuh \
	kernels/cuda/lora/shrink.cuh

cuda_images = kernels/cuda/attention_image.c kernels/cuda/kernels_image.c kernels/cuda/lora_image.c

cuda_common_files = kernels/cuda/compile.sh kernels/formats.h kernels/scalar.h $(cuda_kernel_files)
compile_cuda = $(MKDIR_P) kernels/cuda && sh $(srcdir)/kernels/cuda/compile.sh $(NVCC) $(srcdir) kernels/cuda

# Contracted multiply-adds would give other bits than the host does.
kernels/cuda/kernels_image.c: $(cuda_common_files)
	$(AM_V_GEN)$(compile_cuda) kernels --fmad=false

kernels/cuda/attention_image.c: $(cuda_common_files) $(cuda_attention_files) kernels/attention.h kernels/deal.h \
		kernels/sight.h
	$(AM_V_GEN)$(compile_cuda) attention

kernels/cuda/lora_image.c: $(cuda_common_files) $(cuda_lora_files) kernels/lora.h lib/include/kv/lora.h
	$(AM_V_GEN)$(compile_cuda) lora

CLEANFILES += kernels/cuda/*_image.c kernels/cuda/*.fatbin kernels/cuda/*.ptxas
EXTRA_DIST += kernels/cuda/compile.sh $(cuda_kernel_files) $(cuda_attention_files) $(cuda_lora_files)

if HAVE_AVX2
noinst_LTLIBRARIES += libkv-avx2.la
libkv_internal_la_LIBADD += libkv-avx2.la
libkv_avx2_la_CPPFLAGS = $(INTERNAL_CPPFLAGS)
libkv_avx2_la_CFLAGS = $(AM_CFLAGS) -mavx2 -mf16c -funroll-loops
libkv_avx2_la_SOURCES = \
	kernels/cpu/avx2.c \
	kernels/cpu/avx2.h \
	kernels/cpu/avx2_convert.c \
	kernels/cpu/avx2_copy.c \
	kernels/cpu/avx2_weights.c
endif

presetsdir = $(pkgdatadir)/models
dist_presets_DATA = \
	share/models/deepseek-v2-lite.json \
	share/models/deepseek-v3.2.json \
	share/models/deepseek-v3.json \
	share/models/gemma-2-9b.json \
	share/models/gemma-3-1b.json \
	share/models/gemma-3-27b.json \
	share/models/gpt-oss-20b.json \
	share/models/kimi-k2.json \
	share/models/llama-3.1-70b.json \
	share/models/llama-3.1-8b.json \
	share/models/mamba-340m.json \
	share/models/mistral-7b-v0.1.json \
	share/models/mixtral-8x7b.json \
	share/models/nemotron-h-56b.json \
	share/models/qwen2.5-7b.json \
	share/models/qwen3-30b-a3b.json \
	share/models/qwen3-4b.json \
	share/models/qwen3-next-80b-a3b.json \
	share/models/t5-small.json

lib/layout/embedded.c: lib/layout/embed.sh lib/layout/families.json $(dist_presets_DATA)
	$(AM_V_GEN)$(MKDIR_P) lib/layout && (cd $(srcdir) && echo '#include "layout/embedded.h"' && \
		sh lib/layout/embed.sh kv_families lib/layout/families.json && \
		sh lib/layout/embed.sh kv_presets $(dist_presets_DATA)) >$@.new && mv $@.new $@

CLEANFILES += lib/layout/embedded.c
EXTRA_DIST += lib/libkv.sym lib/layout/embed.sh lib/layout/families.json
