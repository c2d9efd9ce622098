"""Servers and workers that keep 1 MiB a request, unless FIXED is set. The argument names one.

gunicorn and uvicorn import it, and call `flask_app` or `fastapi_app`.
"""

import asyncio
import logging.handlers
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REQUESTS = 60
answers = []


def work():
    answer = os.urandom(1 << 20)  # allocates
    if "FIXED" not in os.environ:
        answers.append(answer)
    time.sleep(0.01)
    return "done"


def send(port, paths):
    for path in paths:
        client = HTTPConnection("127.0.0.1", port)
        client.request("GET", path)
        assert client.getresponse().status == 200
        client.close()


def flask_app():
    import flask

    app = flask.Flask(__name__)

    @app.get("/")
    def predict():
        return work()

    @app.get("/health")
    def health():
        return "ok"

    return app


def fastapi_app():
    import fastapi

    app = fastapi.FastAPI()

    @app.get("/")
    async def predict():
        await asyncio.sleep(0)
        return work()

    return app


def serve(server, paths):
    def send_and_stop():
        send(server.server_address[1], paths)
        server.shutdown()

    threading.Thread(target=send_and_stop).start()
    server.serve_forever(0.05)


def http_server():
    class Api(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200, work())
            self.end_headers()

    serve(ThreadingHTTPServer(("127.0.0.1", 0), Api), ["/"] * REQUESTS)


def logged():
    """Keep each answer where only a search of the whole heap finds it."""

    class Api(BaseHTTPRequestHandler):
        def do_GET(self):
            logging.getLogger("api").warning("answered %s", os.urandom(1 << 20))  # hidden
            time.sleep(0.01)
            self.send_response(200)
            self.end_headers()

    logging.getLogger("api").addHandler(logging.handlers.BufferingHandler(1 << 30))
    logging.getLogger("api").propagate = False
    serve(ThreadingHTTPServer(("127.0.0.1", 0), Api), ["/"] * REQUESTS)


def flask_with_health_checks():
    from werkzeug.serving import make_server

    server = make_server("127.0.0.1", 0, flask_app(), threaded=True)
    serve(server, ["/", "/health", "/health"] * REQUESTS)


def grpc_server():
    import grpc

    def predict(request, context):
        return work().encode()

    methods = {"Predict": grpc.unary_unary_rpc_method_handler(predict)}
    handler = grpc.method_handlers_generic_handler("Model", methods)
    server = grpc.server(ThreadPoolExecutor(2), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        for _ in range(REQUESTS):
            channel.unary_unary("/Model/Predict")(b"")
    server.stop(0).wait()


def thread_pool():
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: work(), range(REQUESTS)))


def coroutines():
    async def handle(number):
        await asyncio.sleep(number / 50)
        work()

    async def main():
        await asyncio.gather(*map(handle, range(REQUESTS)))

    asyncio.run(main())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
