/* One rank's server, from start to stop. */
#include "common/output.h"
#include "common/process.h"
#include "serve/serve.h"

#include <poll.h>
#include <signal.h>

static kv_server *volatile server;

static void handle_signal(int signal_number)
{
    static volatile sig_atomic_t drains;
    if (server && signal_number == SIGTERM && !drains)
        kv_server_request_drain(server);
    else if (server)
        kv_server_request_stop(server);
    drains = true;
}

static void take_signals(void)
{
    struct sigaction action = {.sa_handler = handle_signal, .sa_flags = SA_RESTART};
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGINT, &action, NULL);
    if (signal(SIGHUP, SIG_IGN) != SIG_IGN)
        sigaction(SIGHUP, &action, NULL);
}

kv_status allocate_rank(void)
{
    kv_status status = kv_pool_create(self.layout, &self.pool_options, &self.pool);
    return status || !self.lora_model ? status : create_lora_cache();
}

kv_status start_server(void)
{
    kv_server *started = NULL;
    kv_status status = kv_server_start(self.pool, &self.server_options, &started);
    server = started;
    if (started)
        take_signals();
    return status;
}

int announce_pool(void)
{
    kv_descriptor *descriptor;
    return print_result(kv_server_describe(server, &descriptor), &descriptor);
}

void serve_until_told_to_stop(void)
{
    if (self.as_daemon)
        daemon_ready();
    struct pollfd stop = {.fd = kv_server_stop_fd(server), .events = POLLIN};
    while (poll(&stop, 1, -1) < 1)
        continue;
}

kv_status stop_server(void)
{
    return server ? kv_server_stop(server) : KV_OK;
}

/* The name goes last, so that whoever waits for it finds the memory free. */
void release_all(void)
{
    kv_server *stopped = server;
    stop_server();
    server = NULL;
    kv_lora_cache_destroy(self.server_options.lora);
    kv_lora_model_free(self.lora_model);
    kv_pool_destroy(self.pool);
    kv_layout_free(self.layout);
    kv_server_free(stopped);
}

void serve_in_public(void)
{
    log_line(KV_LOG_INFO, "ready");
    notify("READY=1");
    serve_until_told_to_stop();
    notify("STOPPING=1");
    log_line(KV_LOG_INFO, "stopping");
}
