//! The proxy's faults are what their names say, since the torture test's audit counts on that.

use idem_tests::{Link, Proxy};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

#[tokio::test]
async fn no_connection_crosses_a_cut_link() {
    let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = Proxy::to(server.local_addr().unwrap().port()).await;
    let connect = async || TcpStream::connect(("127.0.0.1", proxy.port)).await.unwrap();

    proxy.set(Link::Cut);
    assert_eq!(connect().await.read(&mut [0]).await.unwrap(), 0);
    proxy.set(Link::Open);
    let mut client = connect().await;
    client.write_u8(7).await.unwrap();

    let (mut first, _) = server.accept().await.unwrap();
    assert_eq!(first.read_u8().await.unwrap(), 7);
}
