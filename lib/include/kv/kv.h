/* libkv: paged KV caches, and transfers between pools whose layouts differ.
 *
 * Conventions of every header:
 *  - A call that can fail returns a kv_status and changes nothing when it fails.
 *  - An options struct begins with `size`, which the caller sets to the struct's sizeof. Every other
 *    field takes its default when it is zero, and a NULL pointer stands for all the defaults.
 *  - A call that frees a handle accepts NULL.
 *  - The library never exits, prints, forks, changes the environment or takes a signal. */
#ifndef KV_KV_H
#define KV_KV_H

#include <kv/adapter.h>
#include <kv/adopt.h>
#include <kv/attach.h>
#include <kv/attention.h>
#include <kv/client.h>
#include <kv/descriptor.h>
#include <kv/file.h>
#include <kv/group.h>
#include <kv/layers.h>
#include <kv/layout.h>
#include <kv/lora.h>
#include <kv/plan.h>
#include <kv/pool.h>
#include <kv/prefix.h>
#include <kv/report.h>
#include <kv/sequence.h>
#include <kv/server.h>
#include <kv/status.h>
#include <kv/step.h>
#include <kv/transceiver.h>
#include <kv/transport.h>

#endif
